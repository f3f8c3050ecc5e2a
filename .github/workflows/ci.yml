name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # torch's Linux wheel and its CUDA libraries take 7 GB, and a runner has no room for a second copy.
  PIP_NO_CACHE_DIR: "1"

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Let tests mount a tmpfs of their own, which they would otherwise imitate
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  other-torch:
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.9.1", "2.16.0"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test-torch TORCH=${{ matrix.torch }}

  library:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make test-library site PYTHON=python

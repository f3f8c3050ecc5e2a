# Runs a project's GPU tests on GitHub's CPU runner. Copy this to .github/workflows/, and set the repository
# variable DEVSAFE_URL to the address of devsafe's git repository, with @COMMIT at its end.
name: GPU tests, simulated

on: [push, pull_request]

permissions:
  contents: read
  security-events: write # to upload the findings
  actions: read # the upload needs it in a private repository

jobs:
  simulated:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install
        run: pip install --no-cache-dir . pytest "devsafe @ git+$DEVSAFE_URL"
        env:
          DEVSAFE_URL: ${{ vars.DEVSAFE_URL }}
      # To begin with today's findings, run this once with --write-baseline devsafe-baseline.json, commit that file,
      # and set baseline = "devsafe-baseline.json" under [tool.devsafe] in pyproject.toml.
      - name: Test on two simulated GPUs, and fail on a misuse of one
        run: devsafe check --devices 2 --sarif devsafe.sarif -- pytest
      - name: Show the findings beside their lines
        if: ${{ !cancelled() && hashFiles('devsafe.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: devsafe.sarif
          category: devsafe

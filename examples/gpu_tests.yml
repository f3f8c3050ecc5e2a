# Runs a project's GPU tests on GitHub's CPU runner. Copy this to .github/workflows/, and set the repository
# variable DEVSAFE_URL to the address of devsafe's git repository, with @COMMIT at its end.
name: GPU tests, simulated

on: [push, pull_request]

permissions:
  contents: read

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
      - name: Test on two cards, and fail a test that misuses one
        run: pytest --devsafe-sim=cuda:2 --devsafe-check

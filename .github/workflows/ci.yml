name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # The runner has no GPU, and torch's CPU build is several GB smaller.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

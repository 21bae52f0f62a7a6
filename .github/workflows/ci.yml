name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"  # MXNet and onnxruntime-training run on nothing later
      - run: bash .ci/run
        env:
          # PyPI's torch for Linux is the CUDA build, of several GB. pip prefers the +cpu one that is found here.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  packaging:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # pip installs from a clone of this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install build
      - run: python scripts/check_packaging.py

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
    env:
      # PyPI's torch for Linux brings gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run

  # The oldest release that pyproject.toml allows, and the newest.
  torch:
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.11.0", "torch"]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # dev.py keeps a torch that it finds in .venv.
      - run: python -m venv .venv
      - run: .venv/bin/pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - run: python scripts/dev.py test
      - run: python scripts/dev.py test-slow
      - run: python scripts/dev.py test-cuda

  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/dev.py test tests/numerics tests/guard tests/engine/test_trainer.py

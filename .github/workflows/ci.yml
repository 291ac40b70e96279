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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CCACHE_DIR: ${{ github.workspace }}/.ccache
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: .ccache
          key: ccache-${{ hashFiles('csrc/**', 'kernels/*.h', 'setup.py') }}
          restore-keys: ccache-
      # .ci/run would install it too, but only as root.
      - run: sudo apt-get update && sudo apt-get install --yes ccache
      - run: .ci/run

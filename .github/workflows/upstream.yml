name: Upstream

# A failure says that the next release of a library will need work before its code can be recorded.
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - library: MONAI's development branch
            install: --no-deps git+https://github.com/Project-MONAI/MONAI@dev
          - library: torch's nightly build
            install: --pre --index-url https://download.pytorch.org/whl/nightly/cpu torch
    name: ${{ matrix.library }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: make install
      - run: .venv/bin/python -m pip install --upgrade ${{ matrix.install }}
      - run: .venv/bin/python -m tools.upstream

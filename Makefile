# Each target sets up what it needs: a virtual environment, the dependencies and the extension.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

PY := $(VENV)/bin/python
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/*.h csrc/simd/* kernels/*.h)

.PHONY: demo test lint bench install

demo: install
	$(PY) -m fastcore train --out runs/demo --overwrite

test: install
	$(PY) -m pytest $(ARGS)

lint: install
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: install
	$(PY) -m pytest benchmarks --benchmark-quiet --benchmark-max-time 0.15 --benchmark-min-rounds 2 --results benchmarks/results/current.json $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES) | $(VENV)/.torch
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@

# torch goes first, or pip would pick the newest release for the packages that need it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet "$(TORCH)"
	touch $@

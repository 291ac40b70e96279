# Each target sets up what it needs: a virtual environment, the dependencies and the extension.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

PY := $(VENV)/bin/python
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/*.h csrc/*/* kernels/*.h)

.PHONY: demo test test-fast test-nnunet test-upstream lint docs bench bench-programs kernel-report gpu-check gpu-rehearse sanitize aarch64 install

demo: install
	$(PY) -m fastcore train --out runs/demo --overwrite
	$(PY) -m fastcore predict runs/demo runs/demo/demo_data/imagesTs --out runs/demo/predictions --overwrite
	$(PY) -m fastcore evaluate runs/demo/predictions runs/demo/demo_data/labelsTs --out runs/demo/scores --overwrite \
		--images runs/demo/demo_data/imagesTs

# Passive, since each process's idle threads would otherwise spin on the other's core.
# A file stays on one worker, which shares its builds. tests/selection.py puts the files in order.
PYTEST := OMP_WAIT_POLICY=passive $(PY) -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) --durations 25 $(ARGS)

test-fast: install
	$(PYTEST) -m fast --hypothesis-profile fast $(ARGS)

# nnU-Net needs another torch, so it has an environment of its own. That uses the extension which `install` has built.
NNUNET_VENV ?= .venv-nnunet
# The tests expect our code to run, so these are compared releases.
NNUNET ?= torch==2.14.1 torchvision==0.29.1 nnunetv2==2.8.1 batchgenerators==0.25.6 batchgeneratorsv2==0.3.6 \
	acvl_utils==0.2.6 dynamic_network_architectures==0.4.4

test-nnunet: install $(NNUNET_VENV)/.installed
	OMP_WAIT_POLICY=passive $(NNUNET_VENV)/bin/python -m pytest tests/nnunet --durations 5 $(ARGS)

$(NNUNET_VENV)/.installed: pyproject.toml Makefile | install
	$(PYTHON) -m venv $(NNUNET_VENV)
	FASTCORE_NO_EXTENSION=1 $(NNUNET_VENV)/bin/python -m pip install --quiet --editable ".[train]" $(NNUNET) \
		hypothesis pytest pytest-benchmark
	touch $@

# The oldest and the newest releases that fastcore/_targets/compared/ lists.
test-upstream: install
	$(PY) -m tools.upstream --with oldest $(ARGS)
	$(PY) -m tools.upstream --with newest $(ARGS)

lint: install
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run --Werror $(filter %.cpp %.h,$(SOURCES)) kernels/*.cu $(wildcard tools/cuda_standin/*.cpp tools/cuda_standin/*.h)

# The manual and the API reference, in site/. A broken link or anchor fails the build.
docs: install
	$(PY) -m mkdocs build

# With FILES, such as "whole_job dice", it replaces only their stored results. With ARGS, such as "-k Adam", it only prints.
BENCHMARKS := $(or $(FILES:%=benchmarks/test_%.py),benchmarks --ignore benchmarks/test_common_networks.py)

bench: install
	$(PY) -m pytest $(BENCHMARKS) --benchmark-quiet $(or $(ARGS),--results benchmarks/results/current.json)
	$(if $(ARGS),,$(PY) -m benchmarks.report)

# The suite of programs and the common networks take 20 minutes, in nnU-Net's environment. The list above skips them.
bench-programs: install $(NNUNET_VENV)/.installed
	$(NNUNET_VENV)/bin/python -m pip install --quiet $(NNUNET) einops lightning openvino pytorch-ignite segmentation_models_pytorch torchio
	$(NNUNET_VENV)/bin/python -m pytest benchmarks/test_programs.py benchmarks/test_common_networks.py --benchmark-quiet \
		$(or $(ARGS),--results benchmarks/results/current.json)
	$(if $(ARGS),,$(PY) -m benchmarks.report)

kernel-report: install
	$(PY) -m tools.kernel_report $(ARGS)

# Installs nothing: it runs offline, with the active Python.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

# gpu-check on a stand-in CUDA runtime, with the versions that a GPU machine has. STANDIN takes the stand-in's options.
REHEARSAL_PYTHON ?= PYENV_VERSION=3.12 python3.12
REHEARSAL_VENV ?= .venv-rehearsal
REHEARSAL_PY := $(REHEARSAL_VENV)/bin/python

gpu-rehearse: $(REHEARSAL_VENV)/.installed
	$(REHEARSAL_PY) -m tools.cuda_standin $(STANDIN) python -m tools.gpu_check $(ARGS)

# The benchmarks' optional peers are left out, as they may be on that machine.
$(REHEARSAL_VENV)/.installed: $(SOURCES) tools/cuda_standin/requirements.txt
	test -e $(REHEARSAL_PY) || $(REHEARSAL_PYTHON) -m venv $(REHEARSAL_VENV)
	$(REHEARSAL_PY) -m pip install --quiet --editable ".[train]" --requirement tools/cuda_standin/requirements.txt
	touch $@

sanitize: install
	$(PY) -m tools.sanitize $(ARGS)

aarch64: install
	$(PY) -m tools.aarch64 $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: $(SOURCES) | $(VENV)/.torch
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@

# torch goes first, or pip would pick the newest release for the packages that need it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet "$(TORCH)"
	touch $@

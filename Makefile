# Each target does its own set-up: a virtual environment, and an OpenCL device if there is none.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: help setup demo test lint format bench bench-gpu docs clean

help:
	@echo "make demo    schedule, check and time three kernels"
	@echo "make test    run the tests"
	@echo "make lint    run ruff and mypy"
	@echo "make format  format the source"
	@echo "make bench   install the peers, and run the benchmarks (ARGS=--help)"
	@echo "make bench-gpu  run the GPU tests and benchmarks, on an NVIDIA GPU"
	@echo "make docs    build the manual as HTML, in build/manual"
	@echo "make clean   delete the virtual environment and build products"

setup: $(READY)

$(READY): setup.cfg pyproject.toml .ci/setup
	PYTHON="$(PYTHON)" bash .ci/setup "$(VENV)"
	touch $@

demo: $(READY)
	$(BIN)/polyfuse demo

test: $(READY)
	$(BIN)/pytest -n 2 --doctest-modules polyfuse tests $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .

$(VENV)/.peers: $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	bash .ci/apt-install gcc clang-14 clang-19 libpolly-19-dev || \
	    echo "Going on without the missing compilers."
	touch $@

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks.run --output build/benchmarks $(ARGS)

$(VENV)/.gpu: $(READY)
	@nvidia-smi --list-gpus 2>/dev/null || \
	    { echo "make bench-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cuda]' torch
	touch $@

bench-gpu: $(VENV)/.gpu
	@$(BIN)/python -m benchmarks.gpu
	$(BIN)/pytest -n 2 tests/cuda tests/schedule/test_gpu_rules.py
	$(BIN)/python -m benchmarks.run gpu --output build/gpu-benchmarks $(ARGS)

docs: $(READY)
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet doc build/manual

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

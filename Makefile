# Each target but bench-gpu does its own set-up: a virtual environment, and an OpenCL device.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
EXAMPLES := tests/test_manual.py tests/display/test_lessons.py tests/benchmarks

.PHONY: help setup demo bytecode test test-examples lint format bench bench-gpu docs clean

help:
	@echo "make demo    schedule, check and time three kernels"
	@echo "make test    run the package's tests"
	@echo "make test-examples  run the manual's examples, the lessons, and the benchmarks at small sizes"
	@echo "make lint    run ruff and mypy"
	@echo "make format  format the source"
	@echo "make bench   install the peers, and run the benchmarks (ARGS=--help)"
	@echo "make bench-gpu  check and time kernels on an NVIDIA GPU (ARGS=--help)"
	@echo "make docs    build the manual as HTML, in build/manual"
	@echo "make clean   delete the virtual environment and build products"

setup: $(READY)

$(READY): setup.cfg pyproject.toml .ci/setup
	PYTHON="$(PYTHON)" bash .ci/setup "$(VENV)"
	touch $@

demo: $(READY)
	$(BIN)/polyfuse demo

# The tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the package.
bytecode: $(READY)
	$(BIN)/python -m compileall -q polyfuse

test: bytecode
	$(BIN)/pytest -n 2 --doctest-modules polyfuse tests $(EXAMPLES:%=--ignore=%) $(ARGS)

test-examples: bytecode
	$(BIN)/pytest -n 2 $(EXAMPLES) $(ARGS)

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

# It installs nothing, as the machine may have no network.
bench-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

docs: $(READY)
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet doc build/manual

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

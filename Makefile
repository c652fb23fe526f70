PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SOURCES := pyproject.toml setup.py $(wildcard src/samerun/kernels/*.[ch])
BENCH ?= diff shapes match seal probe probe_jax roundtrip fingerprint locate gate events remote scale
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow test-gpu lint sanitize bench

demo: $(VENV)/.demo
	$(BIN)/python examples/resume/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -rs -m gpu tests/gpu
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/.dev
	fuzz/sanitize.sh

bench: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	set -e; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name; done

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(SOURCES) | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --disable-pip-version-check -e . torch==2.13.0
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.dev: $(SOURCES) | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]' torch==2.13.0
	$(BIN)/python -m compileall -q src
	touch $@ $(VENV)/.demo

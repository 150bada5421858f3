PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint test-architectures test-gpu test-slurm test-op-samples test-deepspeed benchmark

# The demo has a planted fault, so exit code 1 (findings) is its success.
demo: $(VENV)/.demo
	$(BIN)/python -m probe_runner task=guard; test $$? -eq 1

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: $(VENV)/.dev
	TEST_DEVICE=real $(BIN)/python -m pytest -q tests/gpu

test-architectures: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m architectures

test-slurm: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slurm

test-op-samples: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet expecttest
	$(BIN)/python -m pytest -q -m op_samples

test-deepspeed: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --constraint constraints.txt deepspeed
	$(BIN)/python -m pytest -q -m deepspeed

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/run_all.py --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[numba]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@

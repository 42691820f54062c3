PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-bounds lint gpu

demo: .venv/.installed
	$(BIN)/qatkit demo

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The CPU kernels check no bounds. This runs their property tests on a build that does.
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q -n 2 tests/kernels/test_parity.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu: .venv/.installed-dev
	$(BIN)/pytest -q -m cuda
	$(BIN)/python -m benchmarks.kernels --device cuda
	$(BIN)/python -m benchmarks.training --device cuda

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.installed

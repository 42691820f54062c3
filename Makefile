PYTHON ?= python3
BIN := .venv/bin
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo test test-slow test-phones test-bounds lint gpu

demo: .venv/.installed
	$(BIN)/qatkit demo

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The phones' runtimes pin old packages, so they get an environment of their own, which borrows the rest from .venv.
test-phones: .venv/phones/.installed
	.venv/phones/bin/python -m pytest -q -n 2 --dist worksteal -m phones $$(grep -rlw phones tests --include='test_*.py')

# The CPU kernels check no bounds. This runs their property tests on a build that does.
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q -n 2 tests/kernels/test_parity.py tests/kernels/test_step.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu: .venv/.installed-dev
	$(BIN)/pytest -q -m cuda
	$(BIN)/python -m benchmarks.kernels --device cuda
	$(BIN)/python -m benchmarks.training --device cuda

.venv/phones/.installed: .venv/.installed-dev
	$(BIN)/python -m venv .venv/phones
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(PACKAGES)')')" >"$$(.venv/phones/bin/python -c '$(PACKAGES)')/outer.pth"
	.venv/phones/bin/pip install -q --no-warn-conflicts -e '.[executorch,litert-micro,qnn]' ethos-u-vela
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/.installed

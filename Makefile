PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal

# The tests start mag about 150 times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test test-oldest-triton test-agents lint

# make run MODEL=repo:quant ARGS="--port 8000"
run: .venv/.run
	$(BIN)/mag $(MODEL) $(ARGS)

# Lint, and quick tests of every package.
check: lint
	$(PYTEST) $(WORKERS) --quiet -m "not weights and not gpu" @tests/fast.txt $(ARGS)

test: .venv/.test
	$(PYTEST) $(WORKERS) $(ARGS)

# The oldest Triton that mag allows refuses some code that later ones take.
test-oldest-triton: .venv/.test .venv/oldest-triton
	PYTHONPATH=.venv/oldest-triton $(PYTEST) tests/kernels/triton/test_compile.py -k sm_90 $(ARGS)

# Installs the real coding agents and runs each against mag. See docs/agents.md.
test-agents: .venv/.test
	MAG_TEST_AGENTS=1 $(BIN)/python -m pytest -m agents tests/agents $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check mag tests bench
	$(BIN)/ruff format --check mag tests bench
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mag into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.run

.venv/oldest-triton: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

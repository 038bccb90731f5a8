PYTHON ?= python3
BIN := .venv/bin
NO_PYTHON = $(error There is no $(PYTHON). Run: sudo apt install python3)
INSTALL = @$(if $(shell command -v $(PYTHON) 2>/dev/null),$(PYTHON),$(NO_PYTHON)) -m bootstrap
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
WORKERS := --numprocesses auto --maxprocesses 4 --dist worksteal

# The tests start mag about 150 times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test test-oldest-triton test-agents test-cluster test-vulkan test-windows lint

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

# Real Ray, in network namespaces. See docs/cluster.md.
test-cluster: .venv/.test
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[cluster]'
	MAG_TEST_CLUSTER=1 $(BIN)/python -m pytest tests/cluster/test_on_ray.py $(ARGS)

# The Vulkan backend on lavapipe, under the validation layer. See docs/vulkan.md.
test-vulkan: export MAG_TEST_VULKAN ?= 1
test-vulkan: .venv/.test .venv/lavapipe/.fetched
	tests/lavapipe.sh env $(PYTEST) $(WORKERS) -m vulkan $(ARGS)

# Windows' Python under Wine. See docs/windows.md.
test-windows: .venv/.test .venv/wine/.fetched
	tests/wine.sh $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check mag bootstrap tests bench
	$(BIN)/ruff format --check mag bootstrap tests bench
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy bootstrap
	$(BIN)/lint-imports

# The installer makes .venv, and chooses the build of torch. See docs/install.md.
.venv/.run: pyproject.toml constraints.txt
	$(INSTALL)
	@touch $@

.venv/.test: pyproject.toml constraints.txt
	$(INSTALL) --dev
	@touch $@ .venv/.run

.venv/wine/.fetched: pyproject.toml constraints.txt | .venv/.test
	tests/wine.sh fetch
	@touch $@

.venv/lavapipe/.fetched: tests/lavapipe.sh | .venv/.test
	tests/lavapipe.sh fetch
	@touch $@

.venv/oldest-triton: | .venv/.test
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

VENV := .venv
BIN := $(VENV)/bin
# uv installs from the lock file. If the machine has none, it is put in .tools.
UV := $(or $(shell command -v uv),.tools/bin/uv)
# Mooncake has one wheel for CUDA and one for the CPU, and they cannot be installed together.
MOONCAKE := $(shell nvidia-smi -L >/dev/null 2>&1 && echo mooncake || echo mooncake-cpu)
SYNC := UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync --frozen --compile-bytecode
PYTEST := $(BIN)/pytest -q

.PHONY: run install install-core install-tests lint test test-fast

run: install
	exec $(BIN)/pdserve up topologies/quickstart.yaml

install: $(UV)
	@sh launch/system-libraries.sh
	$(SYNC) --extra sglang --extra nixl --extra $(MOONCAKE)
	@$(BIN)/python -m compileall -q pdserve

# No engine: enough for the simulated one. It leaves an installed engine in place.
install-core: $(UV)
	$(SYNC) --inexact
	@$(BIN)/python -m compileall -q pdserve

# What the tests need beyond that: the other extras, an S3 server, a browser and some checkers.
install-tests: install
	$(SYNC) --inexact --extra ray --extra s3
	@sh launch/test-tools.sh

lint: install-core
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-fast: install-core
	$(PYTEST) -m "not real and not slow" -n 4

test: install-tests lint test-fast
	$(PYTEST) -m "slow and not real" -n 4
	$(PYTEST) -m real

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

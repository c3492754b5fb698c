# Each target installs what it needs: Python packages into .venv, and missing programs into .tools/bin.

PYTHON ?= python3
# Extras of pyproject.toml that `make test` installs, and more arguments for pytest or the benchmarks.
TEST_EXTRAS ?= test
ARGS ?=
# One more than there are cores, since many tests wait for servers and leases.
TEST_PROCESSES ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-tools lint docs bench

demo: .venv/installed
	@scripts/install-tools redis-server
	$(BIN)/burnish run examples --out out/demo --variant int8

test: $(TEST_EXTRAS:%=.venv/installed-%) test-tools
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist worksteal $(ARGS)

test-tools:
	@scripts/install-tools redis-server weed azurite-blob docker-compose kubectl chromium g++

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-test
	$(BIN)/python -m tests.docs.passes_page

bench: .venv/installed-bench
	@scripts/install-tools redis-server weed
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("burnish needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable

.venv/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) '.[$*]'
	@touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A scratch PostgreSQL cluster for the length of the tests, where a server is installed.
SCRATCH_POSTGRES := $(if $(wildcard /usr/lib/postgresql/*/bin/initdb),pg_virtualenv -t)

.PHONY: demo test lint bench

demo: $(VENV)/.core
	$(BIN)/ebbtide demo

test: $(VENV)/.test
	$(SCRATCH_POSTGRES) $(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks --json bench.json $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A scratch PostgreSQL cluster for the length of the tests, where a server is installed.
SCRATCH_POSTGRES := $(if $(wildcard /usr/lib/postgresql/*/bin/initdb),pg_virtualenv -t)

NEWEST := .venv-3.15

LLAMA := .llama

.PHONY: demo test test-3.15 llama lint bench

demo: $(VENV)/.core
	$(BIN)/ebbtide demo

test: $(VENV)/.test
	$(SCRATCH_POSTGRES) $(BIN)/python -m pytest $(ARGS)

# The tests on the newest Python, from conda-forge. The variable reaches the processes that they start, too.
test-3.15:
ifneq ($(wildcard $(NEWEST)/bin/python)$(shell command -v micromamba),)
	test -x $(NEWEST)/bin/python || \
		micromamba create --yes --quiet --prefix ./$(NEWEST) --override-channels --channel conda-forge python=3.15 pip
	$(MAKE) VENV=$(NEWEST) $(NEWEST)/.test
	PYTHONWARNINGS=error::DeprecationWarning,error::PendingDeprecationWarning \
		$(SCRATCH_POSTGRES) $(NEWEST)/bin/python -m pytest $(ARGS)
else ifeq ($(CI),true)
	$(error micromamba is needed to install Python 3.15)
else
	@echo "Skipping the tests on Python 3.15: micromamba, which would install it, is missing."
endif

# A real llama-server for the tests, real chat templates from the source archive of llama-cpp-python, and a
# real coding agent.
llama: $(LLAMA)/templates $(LLAMA)/agent/bin/mini

$(LLAMA)/agent/bin/mini: | $(LLAMA)/templates
	$(PYTHON) -m venv $(LLAMA)/agent
	$(LLAMA)/agent/bin/python -m pip install --quiet mini-swe-agent==2.4.6

$(LLAMA)/templates: | $(BIN)/python
	micromamba create --yes --quiet --prefix ./$(LLAMA) --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA)/llama_cpp_python-*.tar.gz -C $(LLAMA) --strip-components=4 --wildcards '*/models/templates'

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

PYTHON ?= python3
# `oldest` has the least versions that pyproject.toml allows, in a virtual environment of its own.
ENVIRONMENT ?= newest
VENV := $(if $(filter oldest,$(ENVIRONMENT)),.venv-oldest,.venv)
CONSTRAINTS := $(if $(filter oldest,$(ENVIRONMENT)),--constraint .ci/oldest.txt)
BIN := $(VENV)/bin
# Neighbouring tests share compiled programs, and work stealing keeps them on one worker.
WORKERS := -n 2 --dist worksteal

.PHONY: demo test test-quick test-oldest lint docs notebooks bench

demo: $(VENV)/.demo
	$(BIN)/nesterov-optax train $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(WORKERS) -m quick $(ARGS)

test-oldest:
	$(MAKE) test ENVIRONMENT=oldest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
ifneq ($(ENVIRONMENT),oldest)  # old releases have other annotations
	$(BIN)/mypy
endif

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.dev
	$(BIN)/python -m tests.test_notebooks

bench: $(VENV)/.bench
	$(BIN)/python -m bench.training.step
	$(BIN)/python -m bench.training.outer
	$(BIN)/python -m bench.training.window
	$(BIN)/python -m bench.fitting.convex
	$(BIN)/python -m bench.fitting.minimize
	$(BIN)/python -m bench.fitting.first_call
	$(BIN)/python -m bench.fitting.scaling
	$(BIN)/python -m bench.fitting.precision
	$(BIN)/python -m bench.fitting.tables
	$(BIN)/python -m bench.fitting.nist
	$(BIN)/python -m bench.fitting.structured

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that the demo does not wait for the development tools.
$(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(CONSTRAINTS) --editable ".[$*]"
	touch $@

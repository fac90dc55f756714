PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/.demo
	$(BIN)/nesterov-optax train $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.bench
	$(BIN)/python -m bench.step
	$(BIN)/python -m bench.outer
	$(BIN)/python -m bench.convex
	$(BIN)/python -m bench.minimize
	$(BIN)/python -m bench.first_call
	$(BIN)/python -m bench.convex_scaling
	$(BIN)/python -m bench.tables
	$(BIN)/python -m bench.structured

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra, so that the demo does not wait for the development tools.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# `make lab` and `make test` each do all the set-up that they need, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: lab test check

lab: .venv/.tutorials
	$(BIN)/jupyter lab --allow-root notebooks/1-tour.ipynb

test: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" pytest -n 2 --dist loadfile -rs

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

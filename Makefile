# `make lab` and `make test` each do all the set-up that they need, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
SCRIPTS := workbench/explorer/static/*.js workbench/stepping/static/*.js
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH" pytest -n 2 --dist loadgroup --no-loadscope-reorder -rsx
export DENO_NO_UPDATE_CHECK := 1

.PHONY: lab test test-all test-cuda check

lab: .venv/.tutorials
	$(BIN)/jupyter lab --allow-root notebooks/1-tour.ipynb

test: .venv/.dev
	$(PYTEST) -m "not exhaustive"

test-all: test
	$(PYTEST) -m exhaustive

# Needs a GPU. Each part runs even if one before it has failed.
test-cuda: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA device here.")'
	status=0; export PATH="$(CURDIR)/$(BIN):$$PATH"; \
	pytest -rs tests/capture/test_devices.py || status=1; \
	python benchmarks/cases.py --device cuda || status=1; \
	python benchmarks/slowdown.py --device cuda --rounds 5 transformer convnet lstm scalar agent || status=1; \
	exit $$status

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deno fmt --check $(SCRIPTS)
	$(BIN)/deno lint $(SCRIPTS)
	$(BIN)/deno check --quiet $(SCRIPTS)

.venv/.%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

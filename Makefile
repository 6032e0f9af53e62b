PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test quick lint lab lessons bench gpu

demo: .venv/has-demo
	$(BIN)/python -m evalkit.profile

test: .venv/has-dev
	$(BIN)/python -m pytest

quick: .venv/has-dev
	$(BIN)/python -m pytest -m "not slow"

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/has-notebooks
	$(BIN)/jupyter lab notebooks

# Runs every lesson again, keeps its outputs, and regenerates the exercises.
lessons: .venv/has-dev
	$(BIN)/python notebooks/build.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py

gpu: .venv/has-bench
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python benchmarks/run.py gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(PIP) --editable ".[$*]"
	touch $@

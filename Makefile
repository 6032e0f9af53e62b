PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test quick lowest lint lab lessons bench gpu gpu-on-cpu

demo: .venv/has-demo
	$(BIN)/python -m evalkit.profile

test: .venv/has-dev
	$(BIN)/python -m pytest

quick: .venv/has-dev
	$(BIN)/python -m pytest tests/unit

# The tests, on exactly the lower bounds in pyproject.toml.
lowest: .venv-lowest/ready
	.venv-lowest/bin/python -m pytest

.venv-lowest/ready: pyproject.toml tests/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python tests/lowest.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check -r .venv-lowest/pins.txt --editable ".[test]"
	touch $@

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/has-notebooks
	$(BIN)/jupyter lab notebooks/exercises

# Runs every lesson again, keeps its outputs, and regenerates the exercises.
lessons: .venv/has-dev
	$(BIN)/python notebooks/build.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py

# In the environment that you are in. It needs no network, and only the core dependencies.
gpu:
	$(PYTHON) benchmarks/gpu

# The same on the CPU, in an environment with nothing but the core.
gpu-on-cpu: .venv-core/ready
	.venv-core/bin/python benchmarks/gpu --device cpu --out .venv-core/results

.venv-core/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-core
	.venv-core/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt torch
	.venv-core/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt --editable .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(PIP) --editable ".[$*]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/ready
	$(BIN)/isri demo

test: .venv/ready
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: .venv/ready
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/measure.py
	$(BIN)/python benchmarks/patches.py
	$(BIN)/python benchmarks/harness.py $(if $(DATA),--data $(DATA))
	$(BIN)/python benchmarks/scaling.py $(if $(DATA),--data $(DATA))

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

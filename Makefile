PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/ready
	$(BIN)/isri demo

# The tests start many processes. Without cached bytecode, each would compile torch and transformers again.
test: .venv/ready
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(if $(LONG),--long)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: .venv/ready .peers/ready
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/measure.py
	$(BIN)/python benchmarks/patches.py
	$(BIN)/python benchmarks/unshared.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/profiles.py
	$(BIN)/python benchmarks/spectral.py timing
	$(BIN)/python benchmarks/harness.py $(if $(DATA),--data $(DATA))
	$(BIN)/python benchmarks/scaling.py $(if $(DATA),--data $(DATA))
	$(if $(PAIRS),$(BIN)/python benchmarks/steering.py --peers .peers/bin/python --pairs $(PAIRS))

.peers/ready: constraints.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q -c constraints.txt repeng steering-vectors
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

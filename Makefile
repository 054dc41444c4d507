PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
FASHION ?= $(firstword $(wildcard /usr/share/datasets/fashion-mnist) ~/.raytrainer/data/fashion-mnist)

.PHONY: install demo test test-system lint format bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python jobs/digits.py

test: $(INSTALLED)
	$(BIN)/pytest --ignore tests/system

test-system: $(INSTALLED)
	$(BIN)/pytest tests/system

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/chart.py
	$(BIN)/python benchmarks/one_worker.py --actor
	$(BIN)/python benchmarks/short_run.py --fashion $(FASHION)
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/data.py --fashion $(FASHION)
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/soak.py

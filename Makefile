PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-programs test-exhaustive test-long test-gpu lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("SteadyTune needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/accelerate launch train.py --config demo.yaml

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not programs and not exhaustive and not long'

test-programs: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'programs and not long'

test-exhaustive: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'exhaustive and not programs'

test-long: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

test-gpu: install
	TEST_ON_GPU=1 $(BIN)/pytest tests/test_gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Each target makes .venv by itself and installs only what it needs.

PYTHON ?= $(shell command -v python3.15 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help install demo test test-arm parity lint format docs bench

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1:\2/p' Makefile | awk -F: '{ printf "make %-8s %s\n", $$1, $$2 }'

install: $(VENV)/.has-gabctl ## Install gabctl into .venv

demo: $(VENV)/.has-gabctl ## Train a small chat model on built-in data
	$(BIN)/gabctl demo

test: $(VENV)/.has-dev ## Run the tests; ARGS goes to pytest
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

ARM_TESTS := tests/ops tests/tokenizer/test_rules.py tests/formats/test_fixtures.py
ARM_TESTS += --ignore tests/ops/test_processors.py -k "not definitions"

test-arm: | $(BIN)/pip ## Test the kernels on emulated Arm processors, slowly. Needs x86 Linux and micromamba
	PYTHON=$(BIN)/python tests/on_arm.sh $(VENV)/arm $(or $(ARGS),$(ARM_TESTS))

parity: $(VENV)/.has-parity ## Install PyTorch and Transformers, without which some tests are skipped

lint: $(VENV)/.has-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-dev ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.has-gabctl ## Write the reference pages from the code
	$(BIN)/python docs/generate.py

bench: $(VENV)/.has-bench ## Time gabctl beside its peers; ARGS picks rows. Needs a C++ compiler and 24 GB of memory
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("gabctl needs Python 3.15 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-gabctl: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# llama.cpp is compiled for this processor, because its ready-made builds are much slower.
$(VENV)/.has-bench: PIP_FLAGS := --no-binary llama-cpp-python

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) $(PIP_FLAGS) --editable '.[$*]'
	@touch $@ $(VENV)/.has-gabctl

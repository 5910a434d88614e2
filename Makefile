PYTHON ?= python3
VENV ?= .venv
SDK_VENV ?= .venv-sdk
BIN = $(VENV)/bin
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test test-sdk lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints/current.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints/current.txt --editable '.[test,test-tools,lint]'
	touch $@

demo: install
	$(BIN)/optimum-cli export neuron --model $(MODEL) \
		--batch_size 4 --sequence_length 1024 --tensor_parallel_size 2 smol
	$(BIN)/optimum-cli neuron generate smol --prompt "What is the capital of France?"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2

# A Neuron host's public packages: torch 2.9, torch-xla and transformers 4. Linux on x86_64 only.
$(SDK_VENV)/.installed: pyproject.toml constraints/sdk.txt
	$(PYTHON) -m venv $(SDK_VENV)
	$(SDK_VENV)/bin/pip install --quiet --constraint constraints/sdk.txt --editable '.[test,rehearsal]'
	touch $@

test-sdk: $(SDK_VENV)/.installed
	$(SDK_VENV)/bin/pytest --numprocesses 2

bench: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/export_cost.py

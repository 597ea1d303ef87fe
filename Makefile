PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint

quickstart: .venv/.installed
	$(BIN)/hf-fsdp2 train quickstart --nproc $$($(BIN)/python -c 'import torch; print(torch.accelerator.device_count() or 2)')

test: .venv/.installed
	$(BIN)/pytest -n 2

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@

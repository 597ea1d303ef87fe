PYTHON ?= python3
BIN := .venv/bin

# The layers' own quick tests, and runs on two ranks that match the reference, are killed, resume and export.
QUICK := tests/data/read tests/data/chat/test_formats.py tests/data/cache tests/data/media tests/optim tests/step \
	tests/test_public_surface.py tests/trainer/test_arguments.py \
	tests/trainer/test_packed.py::test_each_sharding_setting_gives_the_reference_run \
	tests/trainer/test_packed.py::test_lora \
	tests/checkpoint/test_crashes.py tests/checkpoint/test_released.py tests/commands/test_export.py

.PHONY: quickstart test test-quick lint

quickstart: .venv/.installed
	$(BIN)/hf-fsdp2 train quickstart --nproc $$($(BIN)/python -c 'import torch; print(torch.accelerator.device_count() or 2)')

test: .venv/.installed
	$(BIN)/pytest -n 2

test-quick: .venv/.installed
	$(BIN)/pytest -n 2 $(QUICK)

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@

# Every target creates .venv first, and creates it anew when pyproject.toml has changed.

PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
VENV := .venv/.installed

export ORT_DISABLE_TELEMETRY := 1

.PHONY: test lint conformance demo docs

test: $(VENV)
	$(BIN)/pytest -n $(JOBS)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)
	$(BIN)/pytest -n $(JOBS) tests/onnx_suite --suite-target cpu

demo: $(VENV)
	$(BIN)/python examples/rank_sentences.py

docs: $(VENV)
	$(BIN)/python scripts/operator_table.py docs/operators.md

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fusile needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

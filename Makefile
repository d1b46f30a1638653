# Every target creates .venv first, and creates it anew when pyproject.toml has changed.

PYTHON ?= python3
JOBS ?= 2
ZOO ?= zoo
BIN := .venv/bin
VENV := .venv/.installed

export ORT_DISABLE_TELEMETRY := 1

.PHONY: test lint conformance demo docs bench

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

RACED := resnet50 mobilenet_v2 minilm bert_base vit_base whisper_encoder smollm2_decode piper_tts

bench: .venv/.rivals
	$(BIN)/python benchmarks/make_zoo.py $(ZOO) $(RACED)
	$(BIN)/python benchmarks/race.py $(ZOO) $(RACED) | tee $(ZOO)/race.txt
	$(BIN)/python benchmarks/plot.py $(ZOO)/race.svg < $(ZOO)/race.txt
	$(BIN)/python benchmarks/behaviour.py $(ZOO)

# Without its dependencies, OpenVINO comes without its telemetry.
.venv/.rivals: $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet matplotlib onnxscript transformers
	$(BIN)/python -m pip install --quiet --no-deps openvino
	touch $@

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fusile needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

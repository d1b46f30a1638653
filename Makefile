# Every target creates its environment first, and creates it anew when pyproject.toml has changed.

PYTHON ?= python3
JOBS ?= 2
ZOO ?= zoo
BIN := .venv/bin
VENV := .venv/.installed

export ORT_DISABLE_TELEMETRY := 1

.PHONY: test test-export test-gpu test-pytorch lint conformance demo docs bench

test: $(VENV)
	$(BIN)/pytest -n $(JOBS)

# Needs Debian's qemu-user and libc6-arm64-cross, to run the libraries for Arm.
test-export: $(VENV)
	$(BIN)/pytest -n $(JOBS) --suite-target export tests/export tests/targets/test_operators.py

GPU_TESTS := $(BIN)/pytest -n $(JOBS) --suite-target gpu

# Needs no GPU. A process either interprets Triton or compiles it, hence the two runs.
test-gpu: .venv/.installed-gpu
	TRITON_INTERPRET=1 $(GPU_TESTS) tests/gpu tests/targets/test_operators.py tests/test_custom_operators.py \
		tests/passes/test_several_results.py
	$(GPU_TESTS) tests/gpu/test_compilation.py

WITH_TRANSFORMERS := PYTHONPATH=.venv/transformers

test-pytorch: .venv/.installed-pytorch
	$(WITH_TRANSFORMERS) $(BIN)/pytest -n $(JOBS) tests/pytorch

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)
	$(BIN)/pytest -n $(JOBS) tests/onnx_suite --suite-target cpu

demo: $(VENV)
	$(BIN)/python examples/rank_sentences.py

docs: .venv/.installed-pytorch
	$(BIN)/python scripts/operator_table.py docs/operators.md
	$(WITH_TRANSFORMERS) $(BIN)/python -m scripts.pytorch_table docs/pytorch-operators.md

RACED := resnet50 mobilenet_v2 minilm bert_base vit_base whisper_encoder smollm2_decode piper_tts

BENCH := .venv-bench/bin/python

bench: .venv-bench/.installed
	$(BENCH) benchmarks/make_zoo.py $(ZOO) $(RACED)
	$(BENCH) benchmarks/race.py $(ZOO) $(RACED) > $(ZOO)/race.txt
	@cat $(ZOO)/race.txt
	$(BENCH) benchmarks/plot.py $(ZOO)/race.svg < $(ZOO)/race.txt
	$(BENCH) benchmarks/behaviour.py $(ZOO)

# transformers needs an older tokenizers than the examples do. Without its dependencies, OpenVINO has no telemetry.
.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-bench
	$(BENCH) -m pip install --quiet torch==2.13.0
	$(BENCH) -m pip install --quiet --editable . diffusers matplotlib onnx-ir onnxruntime onnxscript pillow scikit-image transformers
	$(BENCH) -m pip install --quiet --no-deps openvino
	touch $@

.venv/.installed-gpu: $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[gpu]'
	touch $@

# In a folder of its own, for the sake of tokenizers again. PyTorch's OpInfo database imports expecttest.
.venv/.installed-pytorch: .venv/.installed-gpu
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --target .venv/transformers \
		expecttest transformers
	touch $@

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fusile needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

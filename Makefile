# Every target creates its environment first, and creates it anew when pyproject.toml has changed.

PYTHON ?= python3
JOBS ?= 2
ZOO ?= zoo
BIN := .venv/bin
VENV := .venv/.installed

export ORT_DISABLE_TELEMETRY := 1

.PHONY: test test-applications test-export test-floors test-gpu test-pytorch
.PHONY: lint conformance demo docs bench bench-applications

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

# What leans on a library, with the oldest releases that pyproject.toml allows.
# The tests that are left out need operators which only newer onnx packages define.
test-floors: .venv-floors/.installed
	.venv-floors/bin/pytest -n $(JOBS) -k "not block_format and not packed_codes" tests/compat/test_onnxruntime.py \
		$(patsubst %,tests/onnx_import/test_%.py,files functions quantization strings) \
		$(patsubst %,tests/test_%.py,cli engine explain_page networks progress quantize_images saving tensor_files)

# Without bytecode, each process would spend longer on importing transformers than on its model.
APPLICATIONS := env -u PYTHONDONTWRITEBYTECODE ZOO=$(ZOO) .venv-applications/bin/python

# Downloads its models, and keeps their exports in $(ZOO)/applications.
test-applications: .venv-applications/.installed
	$(APPLICATIONS) -m pytest -n $(JOBS) --dist loadgroup tests/applications

bench-applications: .venv-applications/.installed
	$(APPLICATIONS) benchmarks/applications.py $(ZOO)/applications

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
	$(BENCH) -m pip install --quiet --editable . diffusers matplotlib onnx-ir onnxruntime onnxscript pillow \
		scikit-image scikit-learn skl2onnx transformers
	$(BENCH) -m pip install --quiet --no-deps openvino
	touch $@

.venv-applications/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile torch==2.13.0
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . optimum-onnx sentence-transformers \
		fastembed magika onnxruntime piper-tts rapidocr pytest pytest-xdist
	touch $@

.venv-floors/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) -c 'import tomllib; [print(each.replace(">=", "==")) for each in \
		tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]]' > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/floors.txt --editable . onnxruntime pytest pytest-xdist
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

"""ONNX Runtime's providers for GPUs, and a model's names in generated Triton."""

import numpy as np

import fusile
from fusile.compat import onnxruntime
from fusile.targets.gpu.codegen import kernel
from tests.compat.test_migraphx import LAYER
from tests.oracle import assert_same, run_onnxruntime
from tests.test_names_stay_text import MARK, MODEL


def test_a_provider_for_gpus_picks_the_gpu_target(rng):
    session = onnxruntime.InferenceSession(LAYER.SerializeToString(), providers=[("CUDAExecutionProvider", {})])
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert session._engine._compiler.recipe.target == "gpu"
    feeds = {"x": rng.standard_normal((2, 3, 32), "float32"), "gain": np.array(2, "float32")}
    assert_same(session.run(None, feeds), run_onnxruntime(LAYER, feeds))


def test_names_stay_out_of_generated_code(monkeypatch, rng):
    texts, make_code = [], kernel.Code
    monkeypatch.setattr(kernel, "Code", lambda *a, **k: texts.append(str((a, k))) or make_code(*a, **k))
    feeds = {MODEL.graph.input[0].name: rng.standard_normal((5, 64), "float32")}
    assert_same(fusile.compile(MODEL, "gpu").run(feeds), run_onnxruntime(MODEL, feeds))
    assert texts and not any(MARK in text for text in texts)

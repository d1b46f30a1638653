"""The session, held against ONNX Runtime's own."""

import numpy as np
import onnx
import onnxruntime as real
import pytest

import fusile
from fusile.compat import onnxruntime as ours
from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from tests.oracle import assert_same, parse_model

MODEL = parse_model("""
    g (float[batch, ?] x, int64 count, double[n] extra) => (float[batch, ?] y, int64 twice, double[n] same) {
        y = Relu(x)
        twice = Add(count, count)
        same = Neg(extra)
    }""")
onnx.helper.set_model_props(MODEL, {"characters": "a\nb"})
FEEDS = {"x": [[1, -2.5], [3, 4]], "count": np.array(4), "extra": np.empty(0)}


@pytest.fixture(scope="module")
def sessions():
    return [module.InferenceSession(MODEL.SerializeToString()) for module in (ours, real)]


def signature(session):
    return [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("names", [None, [], ["twice"], ["same", "y"]])
def test_run_takes_lists_scalars_and_empty_arrays(sessions, names):
    assert_same(*(session.run(names, FEEDS) for session in sessions))


def test_a_session_describes_itself(sessions):
    mine, theirs = (
        (signature(each), each.get_modelmeta().custom_metadata_map, each.get_provider_options(), each._model_path)
        for each in sessions
    )
    assert mine == theirs


@pytest.mark.parametrize(
    "declared",
    [
        *(f"{kind}[2, n]" for kind in ("bool", "uint8", "float16", "bfloat16", "float8e4m3fn", "string")),
        "float[]",
        "seq(float[2])",
        "optional(int32[2])",
    ],
)
def test_types_are_spelled_alike(declared):
    model = parse_model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}").SerializeToString()
    assert signature(ours.InferenceSession(model)) == signature(real.InferenceSession(model))


def test_an_output_that_is_not_declared_is_inferred():
    model = parse_model("g (float[n, 3] x) => (y) { y = Transpose(x) }").SerializeToString()
    assert signature(ours.InferenceSession(model)) == signature(real.InferenceSession(model))


@pytest.mark.parametrize("as_path", [str, lambda path: path])
def test_options_and_providers(as_path, tmp_path, monkeypatch):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    options, threads, compile = ours.SessionOptions(), [], fusile.compile
    options.intra_op_num_threads = 3
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    monkeypatch.setattr(fusile.api, "compile", lambda *a, **k: threads.append(k["threads"]) or compile(*a, **k))
    with pytest.warns(UserWarning, match="Skipping the provider 'CoreMLExecutionProvider'"):
        session = ours.InferenceSession(
            as_path(path), options, ["CoreMLExecutionProvider", ("CPUExecutionProvider", {"use_arena": "0"})]
        )
    assert (threads, session._model_path) == ([3], str(path))
    assert session.get_providers() == ours.get_available_providers() == ["CPUExecutionProvider"]


def test_defaults_and_enums_are_onnxruntimes():
    for name, default in vars(ours.SessionOptions()).items():
        assert name.startswith("_") or default == int(getattr(real.SessionOptions(), name))
    for kind in (ours.GraphOptimizationLevel, ours.ExecutionMode):
        assert kind.__members__ == {name: int(x) for name, x in getattr(real, kind.__name__).__members__.items()}


def test_run_options_keep_their_entries(sessions):
    options = ours.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert sessions[0].run(["twice"], FEEDS, options) == [8]
    with pytest.raises(RuntimeError, match="no configuration entry 'absent'"):
        options.get_run_config_entry("absent")


@pytest.mark.parametrize(
    ("names", "changes", "message"),
    [
        (["z"], {}, "no output 'z'"),
        (None, {"x": np.ones((1, 1))}, "has type float64"),
        (None, {"z": 1}, "unknown input 'z'"),
    ],
)
def test_a_bad_call_is_an_invalid_argument(sessions, names, changes, message):
    with pytest.raises(InvalidArgument, match=message):
        sessions[0].run(names, FEEDS | changes)

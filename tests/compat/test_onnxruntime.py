"""The session, held against ONNX Runtime's own."""

import dataclasses
import json
import queue
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest

import fusile
from fusile.compat import onnxruntime as ours
from fusile.compat.onnxruntime._providers import first_usable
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
def test_options_and_providers(as_path, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    options = ours.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = ours.GraphOptimizationLevel.ORT_DISABLE_ALL
    with pytest.warns(UserWarning, match="Skipping the provider 'CoreMLExecutionProvider'"):
        session = ours.InferenceSession(
            as_path(path), options, ["CoreMLExecutionProvider", ("CPUExecutionProvider", {"use_arena": "0"})]
        )
    assert (session._engine._compiler.recipe.threads, session._model_path) == (3, str(path))
    assert session.get_providers() == ours.get_available_providers() == ["CPUExecutionProvider"]


def test_defaults_and_enums_are_onnxruntimes():
    for kind in (ours.SessionOptions, ours.RunOptions):
        for name in (field.name for field in dataclasses.fields(kind) if field.init):
            default = getattr(kind(), name)
            theirs = getattr(getattr(real, kind.__name__)(), name)
            assert default == (theirs if isinstance(default, str) else int(theirs)), name
    for kind in (ours.GraphOptimizationLevel, ours.ExecutionMode, ours.ExecutionOrder):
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


@pytest.fixture(params=[ours, real], ids=["fusile", "onnxruntime"])
def ort(request):
    """A test that takes this holds for ONNX Runtime too."""
    return request.param


def session_of(ort, text, weights=None, **options):
    chosen = ort.SessionOptions()
    for name, value in {"log_severity_level": 4, **options}.items():
        setattr(chosen, name, value)
    return ort.InferenceSession(parse_model(text, weights=weights).SerializeToString(), chosen)


NEGATE = "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Abs(x) }"
X = np.float32([1, -2, 3])


def test_metadata():
    described = parse_model(NEGATE)
    described.producer_name, described.domain, described.doc_string, described.model_version = "me", "a.b", "Text", 7
    described.graph.doc_string = "More"
    for model in (described, parse_model(NEGATE)):
        mine, theirs = (each.InferenceSession(model.SerializeToString()).get_modelmeta() for each in (ours, real))
        assert vars(mine) == {name: getattr(theirs, name) for name in vars(mine)}


def test_an_ortvalue_shares_its_arrays_memory(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := np.float32([[1, 2]]))
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.is_tensor()) == ("cpu", array.ctypes.data, True)
    value.update_inplace(np.float32([[3, 4]]))
    assert array.tolist() == value.numpy().tolist() == np.from_dlpack(value).tolist() == [[3, 4]]
    assert ort.OrtValue.ortvalue_from_shape_and_type([2, 0], np.int64).numpy().shape == (2, 0)


def test_ortvalues_are_fed_and_returned(ort):
    session, feed = session_of(ort, NEGATE), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    assert_same([value.numpy() for value in session.run_with_ort_values(["z", "y"], feed)], [abs(X), -X])
    assert_same(session.run(["y"], feed), [-X])


def test_a_binding_reads_and_writes_the_callers_memory(ort):
    session, x, z = session_of(ort, NEGATE), X.copy(), np.zeros(3, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("y")
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_same([z, *binding.copy_outputs_to_cpu()], [abs(x), abs(x), -x])
    assert binding.get_outputs()[0].data_ptr() == z.ctypes.data


def test_a_bound_output_can_be_the_next_input(ort):
    session = session_of(ort, "g (float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x) }")
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", X)
    for _ in range(2):
        binding.clear_binding_outputs()
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    assert_same(binding.copy_outputs_to_cpu(), [np.tile(X, 4)])


def bound(session, x, **outputs):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return binding


def test_large_outputs_are_written_where_they_are_bound(rng):
    session, (x, y, z) = session_of(ours, NEGATE), rng.standard_normal((3, 1 << 20), np.float32)
    session.run_with_iobinding(binding := bound(session, x, z=z, y=y))
    x += 1
    tracemalloc.start()
    session.run_with_iobinding(binding)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4 and (y == -x).all() and (z == abs(x)).all()


def test_large_outputs_may_lie_anywhere_over_the_input(rng):
    text = "g (float[n] x) => (float[n] y) <int64[1] m = {-1}, int64[1] end = {-9999999}, int64[1] axis = {0}>"
    session, n = session_of(ours, text + "{ r = Slice(x, m, end, axis, m)  y = Sub(r, x) }"), 1 << 15
    for start in (0, 1, n - 1, n, n + 1, 2 * n - 1, 2 * n):
        memory = rng.standard_normal(3 * n, np.float32)
        x, y = memory[n : 2 * n], memory[start : start + n]
        expected = x[::-1] - x
        session.run_with_iobinding(bound(session, x, y=y))
        assert (y == expected).all(), start
    with pytest.raises(InvalidArgument, match="it is bound to"):
        session.run_with_iobinding(bound(session, x, y=memory[: n - 1]))


def test_one_buffer_can_be_bound_as_an_input_and_as_an_output():
    session = session_of(ours, "g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    value, binding = ours.OrtValue.ortvalue_from_numpy(np.ones((70, 70), np.float32)), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert (value.numpy() == 70).all()


@pytest.mark.parametrize(
    ("bind", "message"),
    [
        (lambda b: None, "No output is bound"),
        (lambda b: b.bind_output("w"), "no output 'w'"),
        (lambda b: b.bind_output("y", "cuda"), "device 'cuda'"),
        (lambda b: b.bind_cpu_input("w", X), "no input 'w'"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [3], 0), "0 cannot be the address"),
        (lambda b: b.bind_ortvalue_output("y", ours.OrtValue.ortvalue_from_numpy(np.zeros(3))), "bound to f64"),
        (lambda b: b.bind_ortvalue_output("y", ours.OrtValue.ortvalue_from_numpy(X[:2].copy())), r"bound to f32\[2"),
    ],
)
def test_a_bad_binding_is_refused(bind, message):
    binding = (session := session_of(ours, NEGATE)).io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(InvalidArgument, match=message):
        bind(binding)
        session.run_with_iobinding(binding)


def test_run_async_reports_results_and_failures(ort):
    session, reports = session_of(ort, NEGATE, intra_op_num_threads=2), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *report: reports.put(report), "mine")
    results, *rest = reports.get(timeout=60)
    assert (results[0].tolist(), rest) == ([-1, 2, -3], ["mine", ""])
    session.run_async(["y"], {"x": np.zeros(2)}, lambda *report: reports.put(report), None)
    results, _, message = reports.get(timeout=60)
    assert results == [] and message


ENDLESS = """g (float[n] x) => (float[n] y) <bool go = {1}> {
    y = Loop("", go, x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) { d = Identity(c)  w = Neg(v) }>
}"""


def test_terminate_stops_a_call_that_is_under_way(ort):
    session, options = session_of(ort, ENDLESS), ort.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    for _ in range(2):  # the second does not start
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
            session.run(None, {"x": X}, options)


def test_terminate_stops_a_call_between_kernels_and_the_session_goes_on():
    options, stopping = ours.RunOptions(), [True, False]

    class Stopper(fusile.CustomOp):
        name = "Stopper"

        def compute_shape(self, shapes):
            return shapes[0]

        def compute(self, context, shape, arguments):
            options.terminate = stopping.pop(0)
            return arguments[0].copy()

    fusile.register_op(Stopper())
    session = session_of(ours, "g (float[n] x) => (float[n] y) { h = com.microsoft.Stopper(x)  y = Neg(h) }")
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert_same(session.run(None, {"x": X}, options), [-X])


def test_an_initializer_that_is_listed_as_an_input_can_be_fed(ort):
    text = "g (float[n] x, float a, float b) => (float[n] y) { h = Mul(x, a)  i = Add(h, b)  y = Add(i, c) }"
    weights = {name: np.array(value, np.float32) for name, value in zip("abc", (2, 1, 0), strict=True)}
    session, five = session_of(ort, text, weights), np.array(5, np.float32)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert sorted(each.name for each in session.get_overridable_initializers()) == ["a", "b"]
    for fed in ("", "a", "b", "", "ab", "a"):
        values = weights | dict.fromkeys(fed, five)
        assert_same(session.run(None, {"x": X, **dict.fromkeys(fed, five)}), [X * values["a"] + values["b"]])
    for wrong in ({"c": five}, {"a": np.array(5)}):
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
            session.run(None, {"x": X, **wrong})


def test_a_free_dimension_is_overridden(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    options.add_free_dimension_override_by_name("absent", 1)
    session = ort.InferenceSession(parse_model(NEGATE).SerializeToString(), options)
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [[3]] * 3
    assert_same(session.run(["y"], {"x": X}), [-X])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:2]})


def test_a_profile_is_a_trace_of_calls_and_kernels(ort, tmp_path):
    text = "g (float[n] x) => (float[n] y) { [minus] y = Neg(x) }"
    session = session_of(ort, text, enable_profiling=True, profile_file_prefix=str(tmp_path / "mine"))
    for _ in range(2):
        assert_same(session.run(None, {"x": X}), [-X])
    path = Path(session.end_profiling())
    assert list(tmp_path.glob("mine_*.json")) == [path] and session.end_profiling() == ""
    events = json.loads(path.read_text())
    calls, kernels = ([each for each in events if each["name"] == name] for name in ("model_run", "minus_kernel_time"))
    assert [(each["cat"], each["ph"], each["args"]["op_name"]) for each in kernels] == [("Node", "X", "Neg")] * 2
    for call, kernel in zip(calls, kernels, strict=True):
        assert call["ts"] <= kernel["ts"] <= call["ts"] + call["dur"]


def test_profiling_changes_no_result(tmp_path):
    text = "g () => (float[4] y) { y = RandomUniform<shape=[4], seed=1.0>() }"
    plain, profiled = (
        session_of(ours, text, enable_profiling=on, profile_file_prefix=str(tmp_path / "p")) for on in (False, True)
    )
    for _ in range(2):
        assert_same(profiled.run(None, {}), plain.run(None, {}))


def test_the_optimized_model_runs_elsewhere_with_its_external_data(tmp_path):
    model = parse_model("g (float[3] x) => (float[3] y) { y = Mul(x, w) }", weights={"w": X})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "out").mkdir()
    options = ours.SessionOptions(optimized_model_filepath=str(tmp_path / "out" / "copy.onnx"))
    ours.InferenceSession(tmp_path / "model.onnx", options)
    assert_same(real.InferenceSession(options.optimized_model_filepath).run(None, {"x": X}), [X * X])


def test_the_optimized_model_overwrites_no_other_models_data(tmp_path):
    for folder, weight in (("a", X), ("b", -X)):
        (tmp_path / folder).mkdir()
        model = parse_model("g (float[3] x) => (float[3] y) { y = Mul(x, w) }", weights={"w": weight})
        onnx.save(model, tmp_path / folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    options = ours.SessionOptions(optimized_model_filepath=tmp_path / "b" / "copy.onnx")
    ours.InferenceSession(tmp_path / "a" / "m.onnx", options)
    for name, expected in (("m.onnx", -X * X), ("copy.onnx", X * X)):
        assert_same(real.InferenceSession(tmp_path / "b" / name).run(None, {"x": X}), [expected])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda o: o.add_session_config_entry("session.set_denormal_as_zero", "1"), "set_denormal_as_zero=1"),
        (lambda o: o.add_initializer("w", None), "weights from its options"),
        (lambda o: o.register_custom_ops_library("ops.so"), "register_op"),
        (lambda o: setattr(o, "optimized_model_filepath", "model.ort"), "own format"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(ask, message):
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.NotImplemented, match=message):
        ask(options := ours.SessionOptions())
        ours.InferenceSession(MODEL.SerializeToString(), options)


def test_a_gpu_providers_options_are_honoured_or_refused(monkeypatch):
    monkeypatch.setattr(ours._providers, "find_target", lambda *_: None)
    assert first_usable([("TensorrtExecutionProvider", {"trt_fp16_enable": True})], []).precision == "fp16"
    assert first_usable(["CUDAExecutionProvider"], [{"device_id": 0, "use_tf32": "0"}]).precision is None
    with pytest.raises(fusile.FusileError, match="trt_int8_enable"):
        first_usable(["TensorrtExecutionProvider"], [{"trt_int8_enable": "1"}])


def test_set_seed_repeats_the_draws(monkeypatch):
    monkeypatch.setattr(fusile.ops.random, "_unseeded", None)  # so that the seed ends with this test
    session = session_of(ours, "g () => (float[8] y) { y = RandomNormal<shape=[8]>() }")
    draws = [ours.set_seed(seed) or [session.run(None, {})[0].tolist() for _ in range(2)] for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_errors_are_of_onnxruntimes_classes(ort, tmp_path):
    state = ort.capi.onnxruntime_pybind11_state
    with pytest.raises(state.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(state.InvalidProtobuf):
        ort.InferenceSession(b"\xff not a model")
    with pytest.raises(state.InvalidGraph):
        session_of(ort, "g (float[2] x) => (float[2] y) { y = Unheard(x) }")
    with pytest.raises(state.Fail):
        session_of(ort, "g (float[2] a, float[3] b) => (float[2] y) { y = Add(a, b) }")
    session = session_of(ort, "g (float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(ValueError):
        session.run(None, {"a": X})
    with pytest.raises((state.Fail, state.RuntimeException)):
        session.run(None, {"a": X, "b": X[:2]})
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(state.Fail, match="terminate"):
        session.run(None, {"a": X, "b": X}, options)

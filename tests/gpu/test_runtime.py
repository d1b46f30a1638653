import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch

import fusile
from fusile import FusileError
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.runtime import workspace
from fusile.targets.gpu.runtime.device import Device, DeviceTensor
from fusile.targets.gpu.runtime.lineup import Graph
from tests.networks import NETWORKS, decoder
from tests.oracle import assert_same, node_model
from tests.programs import compile_for_gpu, program, random_feeds
from tests.test_stream import DECODER, EMPTY, PAIRS

LAYER = program("""main(x: f32[n, 2], y: f32[n, 2]):
    return softmax(add(matmul(x, literal(f32[2, 2](1, 2, 3, 4))), y))""")


def spy(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


@pytest.mark.parametrize(("precision", "error"), [(None, 2e-5), ("tf32", 1e-2), ("fp16", 1e-2), ("bf16", 8e-2)])
@pytest.mark.parametrize("name", [*NETWORKS, "decoder"])
def test_networks_agree_with_ref(name, precision, error):
    model, feeds = NETWORKS.get(name, decoder)()
    engine, oracle = compile_for_gpu(model, precision=precision), fusile.compile(model, "ref")
    for size in [(2, 9)] if precision else [(1, 17), (2, 5), (2, 5)]:
        assert_same(engine.run(feeds(*size)), oracle.run(feeds(*size)), error)
    assert (engine.host_steps, engine.variants) == ([], 1)


def test_a_decoder_layer_has_one_product_for_its_queries_keys_and_values(kernels_of):
    model, feeds = decoder()
    kernels = kernels_of(compile_for_gpu(model), feeds(1, 4))
    assert (kernels.count("matmul"), kernels.count("online_attention")) == (5, 1)


def test_sizes_that_round_up_alike_replay_one_graph_from_a_bounded_set(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_LINEUPS", 2)
    monkeypatch.setattr(Device, "seconds", lambda device, work: 1.0)  # timing would capture too
    engine, captures = compile_for_gpu(LAYER), spy(monkeypatch, Device, "capture")
    counts = []
    for seed, size in enumerate([16, 15, 9, 4, 3, 12, 2, 8, 16, 13]):
        feeds = random_feeds(LAYER, seed, n=size)
        assert_same(engine.run(feeds), LAYER.evaluate(feeds))
        counts.append(len(captures))
    assert counts == [0, 1, 1, 1, 2, 2, 2, 2, 2, 3]


def test_graphs_follow_an_arena_that_grows():
    engine = compile_for_gpu(LAYER)
    for seed, size in enumerate([3, 3, 900, 3, 3, 900]):
        feeds = random_feeds(LAYER, seed, n=size)
        assert_same(engine.run(feeds), LAYER.evaluate(feeds))


def test_a_later_call_moves_only_its_inputs_and_allocates_nothing(monkeypatch):
    engine = compile_for_gpu(LAYER)
    engine.run(feeds := random_feeds(LAYER))
    uploads, allocations = spy(monkeypatch, DeviceTensor, "assign"), spy(monkeypatch, Device, "allocate")
    engine.run(feeds)
    assert [id(value) for _, value in uploads] == [id(feeds["x"]), id(feeds["y"])] and not allocations
    assert len(engine._variants.recent[0].executable.workspace.blocks) == 2  # the weights, and one arena


class Foreign:
    """A tensor of some other library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_device_tensors_never_pass_through_the_host(place, monkeypatch):
    engine, runs = fusile.compile(LAYER, "gpu", offload_copy=False), []
    monkeypatch.setattr(DeviceTensor, "__array__", None)
    for seed in range(3):
        feeds = random_feeds(LAYER, seed)
        x, y = (torch.from_numpy(value).to(place) for value in feeds.values())
        runs.append((feeds, engine.run({"x": x.T.contiguous().T.requires_grad_(), "y": Foreign(y)})))
    for feeds, [result] in runs:
        assert result.device.type == place
        assert_same([result.cpu().numpy()], LAYER.evaluate(feeds))


def test_dense_device_tensors_are_not_copied(place, monkeypatch):
    engine = fusile.compile(LAYER, "gpu", offload_copy=False, shapes={"n": 3})
    calls = [random_feeds(LAYER, seed) for seed in range(4)]
    tensors = [{name: torch.from_numpy(x).to(place).clone() for name, x in feeds.items()} for feeds in calls]
    for method in ("assign", "copy", "__array__"):
        monkeypatch.setattr(DeviceTensor, method, None)
    captures = spy(monkeypatch, Device, "capture")
    results = [engine.run(feeds)[0] for feeds in tensors]
    assert_same([x.cpu().numpy() for x in results], [LAYER.evaluate(feeds)[0] for feeds in calls])
    assert len(captures) == 1


@pytest.mark.parametrize("donate", [(), ["x"]])
def test_tensors_that_are_views_or_given_twice(place, donate):
    source = program("""main(x: f32[3, 3], y: f32[3, 3]):
        z = add(neg(x), transpose(y, order=[1, 0]))
        return z, z, reverse(y, axes=[0]), slice(y, axes=[0], starts=[1], ends=[2]), determinant(y)""")
    engine = fusile.compile(source, "gpu", offload_copy=False, donate=donate)
    for start in (0, 1, 4):  # aligned or not
        x = torch.arange(16.0, device=place).square()[start : start + 9].view(3, 3)
        expected = source.evaluate(dict.fromkeys("xy", before := x.cpu().numpy().copy()))
        results = engine.run({"x": x, "y": x})
        assert_same([result.cpu().numpy() for result in (*results, x)], [*expected, before], 1e-4)
        assert len({result.data_ptr() for result in (*results, x)}) == 6


def test_a_result_may_lie_in_a_donated_tensor(place):
    engine = fusile.compile(program("main(x: f32[n]):\n return neg(x)"), "gpu", offload_copy=False, donate=["x"])
    assert engine.run({"x": torch.ones(4, device=place)})[0].tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("x", "complaint"),
    [(torch.ones(3, 2).double(), "has type float64"), (torch.ones(3, 5), "axis 1"), (torch.ones(3, 2) * 1j, "complex")],
)
def test_a_wrong_device_tensor_is_refused(x, complaint, place):
    with pytest.raises(FusileError, match=complaint):
        fusile.compile(LAYER, "gpu", offload_copy=False).run({"x": x.to(place), "y": torch.ones(3, 2).to(place)})


def test_without_offload_copy_every_result_is_a_device_tensor(place):
    source = program(
        "main(x: bf16[4], i: i64[()]):\n return x, literal(i32[1](7)), neg(x), cumulative_product(x, axis=0)"
    )
    x = torch.arange(1, 5, dtype=torch.bfloat16, device=place)
    results = fusile.compile(source, "gpu", offload_copy=False).run({"x": x, "i": 1})
    assert [result.tolist() for result in results] == [[1, 2, 3, 4], [7], [-1, -2, -3, -4], [1, 2, 6, 24]]
    assert {result.device.type for result in results} == {place} and results[0].data_ptr() != x.data_ptr()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="streams need a GPU")
def test_calls_follow_the_callers_stream():
    engine, feeds = fusile.compile(LAYER, "gpu", offload_copy=False), random_feeds(LAYER)
    x, y = (torch.from_numpy(value).cuda() for value in feeds.values())
    results = []
    for turn in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000 * (turn % 2))  # on any other stream, the call would run ahead of its input
            results.append(engine.run({"x": x * turn, "y": y})[0])
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_same([result.cpu().numpy()], LAYER.evaluate({"x": feeds["x"] * turn, "y": feeds["y"]}))


def test_threads_share_an_engine():
    engine, calls = compile_for_gpu(LAYER), [random_feeds(LAYER, seed, n=3 + seed % 2) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(engine.run, calls)), [LAYER.evaluate(feeds) for feeds in calls])


@pytest.mark.parametrize("offload_copy", [True, False])
def test_a_streams_cache_stays_on_the_device(offload_copy, place):
    given = {name: value if offload_copy else torch.from_numpy(value).to(place) for name, value in EMPTY.items()}
    stream, oracle = (fusile.compile(DECODER, each, offload_copy=offload_copy).stream(PAIRS) for each in ("gpu", "ref"))
    for step, ids in enumerate([[1, 2], [3] * 70, [4]]):
        [y] = stream.run({"ids": ids, **({} if step else given)})
        assert_same([torch.as_tensor(y).cpu().numpy()], oracle.run({"ids": ids, **({} if step else EMPTY)}))
    assert isinstance(stream._carried["keys"], DeviceTensor)


@pytest.mark.parametrize("offload_copy", [True, False])
def test_a_token_replays_graphs_and_leaves_its_cache_where_it_is(offload_copy, monkeypatch):
    """For device tensors, the lookups have a graph of their own, which is all that the call waits for."""
    stream, oracle = (fusile.compile(DECODER, each, offload_copy=offload_copy).stream(PAIRS) for each in ("gpu", "ref"))

    def step(feeds):
        assert_same([torch.as_tensor(y).cpu().numpy() for y in stream.run(feeds)], oracle.run(feeds))

    for feeds in ({"ids": [1] * 17, **EMPTY}, {"ids": [2]}, {"ids": [3]}):
        step(feeds)
    cache, replays = stream._carried["keys"].tensor.data_ptr(), spy(monkeypatch, Graph, "run")
    downloads, waits = spy(monkeypatch, DeviceTensor, "__array__"), spy(monkeypatch, Device, "synchronize")
    monkeypatch.setattr(jit, "launch", None)
    monkeypatch.setattr(Device, "capture", None)
    for token in range(4):
        step({"ids": [token]})
    assert (len(replays), len(downloads), len(waits)) == ((4, 8, 0) if offload_copy else (8, 0, 0))  # `y` and `sum`
    assert stream._carried["keys"].tensor.data_ptr() == cache
    with pytest.raises(FusileError, match="index 1000 is outside"):
        stream.run({"ids": [1000]})
    step({"ids": [1]})


def test_a_bad_index_in_a_loop_is_reported_and_then_forgotten():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        walk (int64[n] table, int64 start, int64 steps) => (int64 last) {
            last = Loop<body = step (int64 i, bool go, int64 at) => (bool on, int64 next) {
                on = Identity(go)
                next = Gather(table, at)
            }>(steps, , start)
        }""")
    engine, feeds = fusile.compile(model, "gpu"), {"table": [1, 2, 3, 9], "start": 0}
    with pytest.raises(FusileError, match="index 9 is outside"):
        engine.run({**feeds, "steps": 7})
    for twin in (engine, pickle.loads(pickle.dumps(engine))):
        assert twin.run({**feeds, "steps": 4}) == [9]


@pytest.mark.parametrize("on_device", [True, False])
def test_custom_operators_get_the_tensors_that_they_ask_for(on_device, place):
    seen = []

    class Twice(fusile.CustomOp):
        name, runs_on_offload_target = "twice", on_device

        def compute_shape(self, inputs):
            return inputs[0]

        def compute(self, context, shape, inputs):
            seen.append(inputs[0].device.type if on_device else type(inputs[0]))
            inputs[0] *= 2
            return inputs[0]

        def output_alias(self, inputs):
            return [0]

    fusile.register_op(Twice())
    source = program(
        "main(x: f32[2, n]):\n a = neg(x)\n b = twice(transpose(a, order=[1, 0]))\n return b, exp(b), twice(a), a"
    )
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    a = -feeds["x"]
    for _ in range(3):
        assert_same(engine.run(feeds), [2 * a.T, np.exp(2 * a.T), 2 * a, a])
    assert set(seen) == {place if on_device else np.ndarray} and engine.host_steps == []


def test_an_operator_without_a_kernel_runs_on_the_host_between_copies():
    source = program(
        "main(x: f32[n, 3, 3]):\n a = neg(x)\n return mul(exp(determinant(a)), reduce_sum(a, axes=[1, 2]))"
    )
    engine = compile_for_gpu(source)
    for seed in range(3):
        assert_same(engine.run(feeds := random_feeds(source, seed)), source.evaluate(feeds))
    assert engine.host_steps == ["determinant"]


@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_an_index_out_of_range_is_the_error_that_ref_gives(bad):
    good, table = {"ids": np.array([[0, -5], [4, 1]])}, {"table": np.arange(15, dtype=np.float32).reshape(5, 3)}
    model, messages = node_model("Gather", good, table, inputs=["table", "ids"]), []
    for engine in (fusile.compile(model, "ref"), fusile.compile(model, "gpu")):
        for _ in range(2):
            with pytest.raises(FusileError, match=f"index {bad} is outside") as raised:
                engine.run({"ids": np.array([[0, 1], [bad, 1]])})
            messages.append(str(raised.value))
            assert_same(engine.run(good), [table["table"][good["ids"]]])
    assert len(set(messages)) == 1


def test_an_engine_is_saved_with_its_options(tmp_path):
    engine, feeds = fusile.compile(LAYER, "gpu", precision="fp16"), random_feeds(LAYER)
    engine.save(tmp_path / "layer.fusile")
    for twin in (fusile.load(tmp_path / "layer.fusile"), pickle.loads(pickle.dumps(engine))):
        assert_same(twin.run(feeds), engine.run(feeds), 0)


def run_python(setting, target):
    script = f"""{setting}
import sys, fusile
source = fusile.Program.from_text("main(x: f32[1]):\\n return neg(x)")
try:
    fusile.compile(source, {target!r}).run({{"x": [1]}})
    print(sorted({{"llvmlite", "torch", "triton"}} & set(sys.modules)))
except fusile.FusileError as error:
    print(error)"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(("target_name", "libraries"), [("cpu", ["llvmlite"]), ("gpu", ["torch", "triton"])])
def test_a_target_imports_only_its_own_libraries(target_name, libraries):
    assert run_python("", target_name) == str(libraries)


def test_without_a_gpu_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, "")
    assert "finds no GPU. Install a driver" in run_python("", "gpu")
    assert "pip install 'fusile[gpu]'" in run_python("import sys; sys.modules['triton'] = None", "gpu")

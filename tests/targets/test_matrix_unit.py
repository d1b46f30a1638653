"""Products on AMX. Every host compiles them, and one that has the unit runs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile
from fusile.api import build_engine, open_source
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import host_isa, isa_with
from fusile.targets.cpu.codegen.jit import assembly
from fusile.targets.cpu.microkernels.amx import Amx
from fusile.targets.cpu.runtime.generation import SCHEDULER, write_code
from tests.machines import run_fenced
from tests.oracle import assert_same, node_model, parse_model
from tests.programs import program, random_feeds
from tests.targets.test_operators import ATTENTION

FEATURES = ["avx2", "avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16", "amx-tile", "amx-bf16", "amx-int8"]
WITH_UNIT = isa_with("x86_64-unknown-linux-gnu", "x86-64", FEATURES)
SIZES = (1, 2, 3, 15, 16, 17, 31, 32, 33, 48, 64, 65, 130, 257)
needs_unit = pytest.mark.skipif(not all(map(host_isa().has, FEATURES)), reason="no AMX")


def on_unit(at, plans):
    return next(plan for plan in plans if isinstance(plan.microkernel, Amx))


def engine_of(source):
    return build_engine(open_source(source), cpu.Target(Options(2, precision="bf16", validate=True), choose=on_unit))


def small_numbers(rng, *dims):
    """bfloat16 holds them, and float32 their sums in any order."""
    return rng.integers(-9, 10, dims).astype(np.float32)


def any_bytes(rng, dtype, *dims):
    return rng.integers(256, size=dims).astype(dtype)


def assert_exact(model, *calls):
    engine, oracle = engine_of(model), fusile.compile(model, "ref")
    for feeds in calls:
        assert_same(run_fenced(engine, feeds)[0], oracle.run(feeds), 0)


def plain_product(rng, rows, zero=None):
    """Of floats, or of bytes whose weights have that zero point. Returns feeds too."""
    if zero is None:
        feeds, weights = {"x": small_numbers(rng, rows, 300)}, {"w": small_numbers(rng, 300, 128)}
        return node_model("MatMul", feeds, weights, symbolic=False), feeds
    feeds, weights = {"x": any_bytes(rng, np.uint8, rows, 300)}, {"w": any_bytes(rng, np.int8, 300, 128)}
    weights["z"] = np.int8(zero)
    return node_model("MatMulInteger", feeds, weights, inputs=["x", "w", "", "z"], symbolic=False), feeds


@pytest.mark.parametrize(
    ("rows", "zero", "instruction"),
    [(64, None, "tdpbf16ps"), (64, 0, "tdpbusd"), (64, 9, "vpdpbusd"), (1, 0, "vpdpbusd")],
)
def test_it_is_chosen_for_many_rows_and_weights_that_fit(rows, zero, instruction, rng):
    model, feeds = plain_product(rng, rows, zero)
    lowered = fusile.parse_onnx(model)
    fusile.passes.run_passes(lowered.main, cpu.Target(Options(2, precision="bf16"), WITH_UNIT).passes())
    _, codes = write_code(SCHEDULER.schedule(lowered.main, ()), WITH_UNIT)
    words = {word for code in codes for word in assembly(code, WITH_UNIT).split()}
    assert words & {"tdpbf16ps", "tdpbusd", "vpdpbusd"} == {instruction}
    assert_same(lowered.evaluate(feeds), fusile.compile(model, "ref").run(feeds), 0)


@needs_unit
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["weights", "bytes", "inputs", "transposed"])
def test_products_are_exact(kind, seed):
    rng = np.random.default_rng(seed)
    depth, columns = rng.choice(SIZES, 2)
    rows = rng.choice(SIZES, 1 + 2 * (seed % 2))  # several make it an open size
    length, calls = "m" if len(rows) > 1 else rows[0], [{"x": small_numbers(rng, each, depth)} for each in rows]
    if kind == "weights":
        weights = {"w": small_numbers(rng, depth, columns), "b": small_numbers(rng, columns)}
        text = f"g (float[{length}, {depth}] x) => (y) {{ p = MatMul(x, w) s = Add(p, b) y = Relu(s) }}"
    elif kind == "bytes":
        weights = {"w": any_bytes(rng, np.int8, depth, columns), "z": np.uint8(77)}
        text = f"g (uint8[{length}, {depth}] x) => (y) {{ y = MatMulInteger(x, w, z) }}"
        calls = [{"x": any_bytes(rng, np.uint8, each, depth)} for each in rows]
    else:
        turn = -1 if kind == "transposed" else 1
        weights, right = {}, ", ".join(map(str, (("k", "n") if len(rows) > 1 else (depth, columns))[::turn]))
        left = "m, k" if len(rows) > 1 else f"{length}, {depth}"
        text = f"g (float[{left}] x, float[{right}] v) => (y) {{ y = Gemm<transB={int(turn < 0)}>(x, v) }}"
        sizes = [(rows[0], depth, columns), *((each, *rng.choice((0, *SIZES), 2)) for each in rows[1:])]
        calls = [{"x": small_numbers(rng, m, k), "v": small_numbers(rng, *(k, n)[::turn])} for m, k, n in sizes]
    assert_exact(parse_model(text, weights=weights), *calls)


@needs_unit
@pytest.mark.parametrize("seed", range(16))
def test_convolutions_are_exact(seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, filters = rng.choice([1, 2, 2, 3]), *rng.choice([(1, 3, 20), (1, 40, 64), (2, 17, 33)])
    image, filter_dims = (2, groups * channels, *rng.integers(5, 12, rank)), (channels, *rng.integers(1, 4, rank))
    geometry = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    geometry |= {"group": groups, "pads": rng.integers(0, 3, 2 * rank).tolist(), "symbolic": False}
    if seed % 2:
        feeds, weights = {"x": small_numbers(rng, *image)}, {"w": small_numbers(rng, groups * filters, *filter_dims)}
    else:
        feeds = {"x": any_bytes(rng, np.uint8, *image)}
        weights = {"w": any_bytes(rng, np.int8, groups * filters, *filter_dims), "zero": np.uint8(seed)}
    assert_exact(node_model("Conv" if seed % 2 else "ConvInteger", feeds, weights, **geometry), feeds)


@needs_unit
def test_an_infinity_stays_in_its_row(rng):
    """What lies past the depth is multiplied too, by zeros."""
    x, w = small_numbers(rng, 40, 37), np.abs(small_numbers(rng, 37, 20)) + 1
    x[1::2] = np.inf
    assert_exact(node_model("MatMul", {"x": x}, {"w": w}, symbolic=False), {"x": x})


@needs_unit
def test_attention_is_one_kernel():
    source, events = program(ATTENTION.format(repeat=3, shared=2)), []
    engine = engine_of(source)
    for sizes in ({"m": 7, "n": 33, "d": 5}, {"m": 70, "n": 130, "d": 16}):
        feeds = random_feeds(source, **sizes)
        assert_same(engine.run(feeds), source.evaluate(feeds), 4e-2, 1)
    engine._trace(feeds, events.append)
    assert "lowered.strip_attention" in {event.instruction.op.name for event in events}


@needs_unit
def test_any_thread_may_call(rng):
    model, feeds = plain_product(rng, 64, 0)
    engine, expected = engine_of(model), fusile.compile(model, "ref").run(feeds)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(engine.run, [feeds] * 40):
            assert_same(results, expected, 0)

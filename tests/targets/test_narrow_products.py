"""`precision` on the CPU, with bfloat16 instructions where the host has them, and without."""

from dataclasses import replace

import numpy as np
import pytest

import fusile
from fusile.api import build_engine, open_source
from fusile.ir.builtins import Literal
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.microkernels.catalogue import microkernels_for
from tests.oracle import assert_same, parse_model, run_onnxruntime
from tests.programs import program, random_feeds
from tests.targets.test_operators import ATTENTION

WITHOUT = replace(host_isa(), features=",".join(x for x in host_isa().features.split(",") if "bf16" not in x))
needs_instructions = pytest.mark.skipif(not microkernels_for(host_isa(), BFLOAT16, FLOAT32), reason="no bfloat16")


def in_pairs(at, plans):
    return next(plan for plan in plans if plan.microkernel.dtype == BFLOAT16)


def target(precision="bf16", isa=None, choose=None):
    return cpu.Target(Options(2, precision=precision, validate=True), isa, choose=choose)


def rounded(array, dtype=BFLOAT16):
    return array.astype(dtype).astype(FLOAT32)


@needs_instructions
@pytest.mark.parametrize(
    ("inputs", "node", "shapes"),
    [
        ("float[n, 37] x", "MatMul(x, w)", {"x": [(1, 37), (20, 37)], "w": (37, 70)}),
        ("float[n, 900] x", "MatMul(x, w)", {"x": [(1, 900), (13, 900)], "w": (900, 130)}),
        ("float[n, k] x, float[k, m] v", "MatMul(x, v)", {"x": [(7, 33), (9, 1)], "v": [(33, 70), (1, 5)]}),
        ("float[300, k] x, float[m, k] v", "Gemm<transB=1>(x, v)", {"x": [(300, 67)], "v": [(19, 67)]}),
        ("float[n, 6, 9, 8] x", "Conv<pads=[1, 0, 2, 1]>(x, w)", {"x": [(2, 6, 9, 8)], "w": (20, 6, 3, 3)}),
        ("float[1, 8, n] x", "Conv<group=2, dilations=[3]>(x, w)", {"x": [(1, 8, 40)], "w": (10, 4, 5)}),
    ],
)
def test_both_operands_are_rounded_and_the_sums_are_not(inputs, node, shapes, rng):
    weights = {"w": rng.standard_normal(shapes["w"], np.float32)} if "w" in shapes else {}
    text = f"g ({inputs}) => (y) {{ y = {node} }}"
    model, exact = (parse_model(text, weights={n: f(x) for n, x in weights.items()}) for f in (np.copy, rounded))
    engine = build_engine(open_source(model), target(choose=in_pairs))
    for call in range(len(shapes["x"])):
        feeds = {name: rng.standard_normal(dims[call], np.float32) for name, dims in shapes.items() if name != "w"}
        assert_same(engine.run(feeds), run_onnxruntime(exact, {name: rounded(x) for name, x in feeds.items()}), 1e-4, 1)
    assert engine.host_steps == []


@needs_instructions
@pytest.mark.parametrize("depth", [1, 2, 5, 8, 37])
def test_an_operand_is_rounded_to_the_nearest_even_in_vectors_of_any_length(depth, rng):
    x = rng.standard_normal((1, depth), np.float32)
    weights = {"w": np.eye(depth + 1, dtype=np.float32)}
    text = f"g (float[1, {depth}] x, float[1, 1] z) => (y) {{ a = Neg(x) c = Concat<axis=1>(a, z) y = MatMul(c, w) }}"
    model, z = parse_model(text, weights=weights), np.zeros((1, 1), np.float32)
    engine, source = build_engine(open_source(model), target(choose=in_pairs)), fusile.parse_onnx(model)
    fusile.passes.run_passes(source.main, target(choose=in_pairs).passes())
    assert ("flush_to_bfloat16" in str(source)) == host_isa().is_x86
    for first, expected in {1 + 2**-8: -1, 1 + 3 * 2**-8: -1 - 2**-6, 1 + 2**-8 + 2**-20: -1 - 2**-7, 1e-39: 0}.items():
        x[0, 0] = first
        for run in (engine.run, source.evaluate)[: 1 + host_isa().is_x86]:
            assert run({"x": x, "z": z})[0].tolist() == [[expected, *rounded(-x[0, 1:]), 0]]


@needs_instructions
def test_attention_stays_one_kernel():
    source, events = program(ATTENTION.format(repeat=3, shared=2)), []
    engine = build_engine(open_source(source), target(choose=in_pairs))
    for sizes in ({"m": 7, "n": 33, "d": 5}, {"m": 40, "n": 130, "d": 16}):
        feeds = random_feeds(source, **sizes)
        assert_same(engine.run(feeds), source.evaluate(feeds), 4e-2, 1)
    engine._trace(feeds, events.append)
    assert "lowered.strip_attention" in {event.instruction.op.name for event in events}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", BFLOAT16), ("fp16", FLOAT16)])
def test_without_instructions_only_the_weights_are_narrow(precision, dtype, rng):
    w, x = rng.standard_normal((200, 130), np.float32), rng.standard_normal((100, 200), np.float32)
    model = parse_model("g (float[n, 200] x) => (y) { y = MatMul(x, w) }", weights={"w": w})
    engine, main = build_engine(open_source(model), target(precision, WITHOUT)), fusile.parse_onnx(model).main
    for rows in (1, 9, 100):
        assert_same(engine.run({"x": x[:rows]}), [x[:rows] @ rounded(w, dtype)], 1e-4, 1)
    fusile.passes.run_passes(main, target(precision, WITHOUT).passes())
    matrices = [at.dtype for at in main if isinstance(at.op, Literal) and at.shape.elements >= w.size]
    assert matrices == [dtype] and "convert" not in str(main)

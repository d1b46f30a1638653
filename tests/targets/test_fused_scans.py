"""Scans that run as one kernel, and look-alikes that must not."""

import pytest

from fusile.api import build_engine, open_source
from fusile.ir.evaluate import evaluate
from fusile.targets import Options, cpu
from tests.onnx_import.test_recurrent import Layer
from tests.oracle import assert_same, run_onnxruntime
from tests.programs import compile_for, launched, program, random_feeds

SCAN = """body(state: f32[g, n, w], x: f32[g, n, w], matrix: f32[g, w, w]):
    {}

main(start: f32[g, n, w], xs: f32[t, g, n, w], matrix: f32[g, w, w]):
    none = broadcast(literal(f32[()](0)), dims=[0, g, n, {width}])
    both = scan(start, none, xs, matrix, body=body, carried=1, stacked=1,
        result=TupleShape(f32[g, n, w], f32[t, g, n, {width}]))
    return element(both, index=0), element(both, index=1)"""


@pytest.mark.parametrize(
    ("step", "width", "fused"),
    [
        ("new = tanh(add(matmul(state, matrix), x))\n    return new, new", "w", True),
        ("new = softmax(add(state, x))\n    return new, reduce_max(mul(new, x), axes=[2])", "1", True),
        ("return add(state, x), mul(state, x)", "w", True),  # the row needs the old state
        ("new = sub(x, reduce_max(state, axes=[1]))\n    return new, new", "w", False),
        ("new = add(x, reverse(state, axes=[1]))\n    return new, new", "w", False),
        ("new = tanh(matmul(matmul(x, transpose(state, order=[0, 2, 1])), x))\n    return new, new", "w", False),
        ("return add(state, x), state", "w", False),
    ],
)
def test_scans_at_any_size(step, width, fused):
    source = program(SCAN.format(step, width=width))
    engine = compile_for(source, threads=3)
    for t, g, n, w in [(4, 2, 5, 17), (3, 1, 1, 64), (2, 1, 101, 3), (0, 2, 2, 2), (2, 2, 0, 2), (1, 3, 2, 1)]:
        if n or fused:
            feeds = {name: x / 4 for name, x in random_feeds(source, t=t, g=g, n=n, w=w).items()}
            assert_same(engine.run(feeds), source.evaluate(feeds), 1e-4)
    assert ("fused_scan" in launched(engine, random_feeds(source))) == fused


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_recurrent_layer_takes_all_steps_in_one_kernel(rng, kind):
    layer = Layer(rng, kind, direction="bidirectional")
    feeds = layer.feeds(9, 3)
    stages = {}
    target = cpu.Target(Options(2, observe=lambda name, at: stages.update({name: at.copy()})))
    engine = build_engine(open_source(layer.model(feeds)), target)
    assert launched(engine, feeds).count("fused_scan") == 1
    expected = run_onnxruntime(layer.model(feeds), feeds)
    assert_same(engine.run(feeds), expected)
    assert_same(evaluate(stages["fuse_scans"], list(feeds.values())), expected)

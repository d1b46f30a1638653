"""Quantizing the layers of branches, loops and recurrent cells."""

import numpy as np
import pytest

import fusile
from fusile.ir.builtins import Literal
from fusile.ops.control import nested
from tests.oracle import parse_model
from tests.test_quantize import BOUNDS, error_of, normal, quantize

MERGED = """g (bool c, float[n, 64] x) => (float[n, 64] y) {
    y = If(c) <then_branch = a () => (float[n, 64] p) { [first] h = MatMul(x, w)  p = Relu(h) },
               else_branch = b () => (float[n, 64] q) { [later] q = MatMul(x, w) }>
}"""
LOOP = """g (int64 steps, float[n, 64] x) => (float[n, 64] y) {
    y = Loop(steps, , x) <body = b (int64 i, bool c, float[n, 64] h) => (bool d, float[n, 64] t) {
        d = Identity(c)  [step] p = MatMul(h, w)  t = Tanh(p)
    }>
}"""
WEIGHTS = {"w": normal(64, 64) / 8}


def large_floats(program):
    constants = (at.op.data for at in nested(program.main) if isinstance(at.op, Literal))
    return [data for data in constants if data.dtype == np.float32 and data.size >= 1024]


@pytest.mark.parametrize("mode", BOUNDS)
def test_both_branches_share_one_rounding_though_the_samples_take_one(mode):
    model = parse_model(MERGED, weights=WEIGHTS)
    program = quantize(model, mode, calibration=[{"c": np.array(True), "x": normal(200, 64, seed=1)}])
    report = program.report
    assert [(layer.name, layer.error is None) for layer in report.layers] == [("first", False), ("later", True)]
    assert report.nested_products == 2 and not large_floats(program)
    assert report.bytes < (0.51 if mode.endswith("16") else 0.3) * report.float_bytes
    for taken in (True, False):
        error = error_of(program, model, {"c": np.array(taken), "x": normal(8, 64, seed=2)})
        assert BOUNDS[mode] / 100 < error < BOUNDS[mode]


@pytest.mark.parametrize("mode", BOUNDS)
def test_a_loop_is_calibrated_on_all_its_steps(mode):
    model = parse_model(LOOP, weights=WEIGHTS)
    seen, unseen = ({"steps": np.array(3), "x": normal(100, 64, seed=seed)} for seed in (1, 2))
    program = quantize(model, mode, calibration=[seen], held_out=[unseen])
    assert [layer.name for layer in program.report.layers] == ["step"] and not large_floats(program)
    assert program.report.output_errors["y"] == pytest.approx(error_of(program, model, unseen), rel=0.02)
    assert BOUNDS[mode] / 100 < program.report.output_errors["y"] < 2 * BOUNDS[mode]


def test_max_error_widens_a_layer_in_a_loop():
    model, feeds = parse_model(LOOP, weights=WEIGHTS), {"steps": np.array(3), "x": normal(8, 64, seed=1)}
    program = quantize(model, "int4-dynamic", held_out=[feeds], max_error=0.05, target="cpu")
    assert [layer.format for layer in program.report.layers] == ["int8"] and error_of(program, model, feeds) < 0.05


def recurrent(cell, directions):
    gates, direction = {"RNN": 1, "GRU": 3, "LSTM": 4}[cell], ["forward", "bidirectional"][directions - 1]
    text = f"""g (float[steps, batch, 32] x) => (float[steps, {directions}, batch, 32] y) {{
        y = {cell}<hidden_size = 32, direction = "{direction}">(x, w, r, b)
    }}"""
    w, r = (normal(directions, gates * 32, 32, seed=seed) / 8 for seed in (1, 2))
    return parse_model(text, weights={"w": w, "r": r, "b": normal(directions, gates * 64) / 8})


@pytest.mark.parametrize("mode", BOUNDS)
@pytest.mark.parametrize(("cell", "directions"), [("RNN", 1), ("GRU", 1), ("LSTM", 2)])
def test_recurrent_layers(cell, directions, mode):
    model = recurrent(cell, directions)
    program = quantize(model, mode, calibration=[{"x": normal(20, 8, 32, seed=3)}])
    assert len(program.report.layers) >= 2 and not large_floats(program)
    assert BOUNDS[mode] / 100 < error_of(program, model, {"x": normal(9, 2, 32, seed=4)}) < BOUNDS[mode]


@pytest.mark.parametrize(("directions", "mode"), [(1, "int8-dynamic"), (2, "int4-weights")])
def test_the_cpu_runs_a_quantized_recurrence_in_kernels(directions, mode):
    program, feeds = quantize(recurrent("LSTM", directions), mode), {"x": normal(9, 2, 32, seed=4)}
    engine = fusile.compile(program)
    np.testing.assert_allclose(engine.run(feeds)[0], program.evaluate(feeds)[0], atol=1e-4)
    assert engine.host_steps == []

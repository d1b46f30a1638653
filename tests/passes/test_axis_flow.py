"""Selections of rows, and products with constants, move up to where they cost least."""

import numpy as np
import pytest

import fusile
from fusile import FusileError, passes
from fusile.ir.dims import value_of
from fusile.ir.validate import validate
from fusile.ops.matmul import Contraction
from fusile.passes.simplify.project_early import project_early
from tests.oracle import assert_agrees, assert_same, parse_model
from tests.programs import random_feeds


def model_of(signature, body, **shapes):
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(dims, np.float32) / 4 if isinstance(dims, tuple) else np.asarray(dims)
        for name, dims in shapes.items()
    }
    return parse_model(f"g ({signature}) => (y) {{ {body} }}", weights=weights)


def work(program, size):
    flops = (at.op.flops(at.shape, *at.input_shapes) for at in program.main if isinstance(at.op, Contraction))
    return value_of(sum(flops), {symbol.name: size for symbol in program.main.symbols}) // 2


def work_after_passes(model, size=16):
    """The multiply-adds that are left. The results must be the same."""
    before, after = fusile.parse_onnx(model), fusile.parse_onnx(model)
    passes.run_passes(after.main, [passes.simplify, project_early], validate=True)
    validate(after.main)
    feeds = random_feeds(before, default=size)
    assert_same(after.evaluate(feeds), before.evaluate(feeds), 1e-4)
    return work(after, size)


LAYER = """
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4) kt = Transpose<perm=[0, 2, 3, 1]>(k4) vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    s = MatMul(qt, kt) p = Softmax(s) m = MatMul(p, vt) mt = Transpose<perm=[0, 2, 1, 3]>(m) m3 = Reshape(mt, flat)
    r = Add(m3, x) n = LayerNormalization(r, g) u = MatMul(n, w) a = Relu(u) z = Add(a, r)"""
OF_LAYER = dict.fromkeys(("wq", "wk", "wv", "w"), (8, 8)) | {"g": (8,), "heads": [0, 0, 2, 4], "flat": [0, 0, 8]}


def layer_work(queries, keys=16):
    return 2 * (2 * keys * 64 + queries * (2 * 64 + 2 * keys * 8))


@pytest.mark.parametrize(
    ("ending", "queries"),
    [
        ("y = Gather<axis=1>(z, first)", 1),
        ("y = Slice(z, starts, ends, axes)", 2),
        ("c = Gather<axis=1>(z, first) y = Add(c, z)", 16),
        ("t = Softmax<axis=1>(z) y = Gather<axis=1>(t, first)", 16),
        ("y = Gather<axis=2>(z, first)", 16),
    ],
)
def test_a_last_layer_computes_only_the_tokens_that_are_read(ending, queries):
    bounds = {"first": [0], "starts": [0, -2], "ends": [4, 99], "axes": [2, 1]}
    assert work_after_passes(model_of("float[2, 16, 8] x", LAYER + " " + ending, **OF_LAYER, **bounds)) == layer_work(
        queries
    )


@pytest.mark.parametrize("indices", ["", "[2]", "[2, 1]"])
def test_tokens_may_be_chosen_by_the_caller(target, indices):
    model = model_of(
        f"float[2, n, 8] x, int64{indices} i", "u = MatMul(x, w) a = Tanh(u) y = Gather<axis=1>(a, i)", w=(8, 8)
    )
    assert work_after_passes(model) == 2 * 64 * (2 if indices else 1)
    engine = fusile.compile(model, target)
    feeds = random_feeds(engine, default=5)
    with pytest.raises(FusileError, match="index 5 is outside axis 1, which has size 5"):
        engine.run(feeds | {"i": np.full_like(feeds["i"], 5)})


@pytest.mark.parametrize(
    ("middle", "inner", "expected"),
    [
        ("h = Add(u, b)", 32, 8 * 6),
        ("h = Add(u, b)", 2, 8 * 2 + 2 * 6),  # a low rank is cheaper as it is
        ("h = Relu(u)", 32, 8 * 32 + 32 * 6),
        ("h = Mul(u, u)", 32, 8 * 32 + 32 * 6),
        ("h = Add(u, one)", 32, 8 * 32 + 32 * 6),
        ("h = Mul(u, one)", 32, 8 * 6),
    ],
)
def test_products_in_a_row_become_one(middle, inner, expected):
    shapes = {"v": (8, inner), "b": (inner,), "one": (), "w": (inner, 6)}
    assert (
        work_after_passes(model_of("float[n, 8] x", f"u = MatMul(x, v) {middle} y = MatMul(h, w)", **shapes))
        == 16 * expected
    )


@pytest.mark.parametrize(("size", "x", "y"), [(1e25, 1e-30, 64e20), (1e-25, 1e30, 64e-20)])
def test_weights_whose_product_leaves_the_range_stay_apart(size, x, y):
    weights = np.full((8, 8), size, np.float32)
    program = fusile.parse_onnx(model_of("float[1, 8] x", "u = MatMul(x, v) y = MatMul(u, w)", v=weights, w=weights))
    project_early(program.main)
    np.testing.assert_allclose(program.evaluate({"x": np.full((1, 8), x, np.float32)})[0], y, rtol=1e-5)


HEAD = """
    p = Conv<pads=[1, 1, 1, 1]>(small, v, b) up = Resize<mode="{mode}">(p, , scales)
    j = Concat<axis=1>({parts}) y = Conv<pads=[{pad}, {pad}, {pad}, {pad}]>(j, w)"""


def head(mode, parts="large, up", window=1):
    shapes = {"v": (64, 2, 3, 3), "b": (64,), "scales": np.float32([1, 1, 4, 4])}
    shapes["w"] = (48, 64 + 3 * parts.count("large"), window, window)
    body = HEAD.format(mode=mode, parts=parts, pad=window // 2)
    return model_of("float[n, 2, 2, 3] small, float[n, 3, 8, 12] large", body, **shapes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("parts", ["up", "large, up", "large, up, large"])
def test_a_pointwise_convolution_comes_before_a_resize(target, mode, parts):
    model = head(mode, parts)
    assert work_after_passes(model, 1) == 48 * (6 * 18 + 96 * 3 * parts.count("large"))
    assert_agrees(model, target, random_feeds(fusile.parse_onnx(model), default=2), tolerance=1e-4)


def test_a_wider_window_stays_after_a_resize():
    model = head("linear", window=3)
    assert work_after_passes(model, 1) == work(fusile.parse_onnx(model), 1)


STEPS = [
    "Add({x}, row)",
    "Mul({x}, column)",
    "Add({x}, {old})",
    "Mul({x}, {old})",
    "MatMul({x}, w{at})",
    "MatMul({x}, w{at})",
    "Transpose<perm=[0, 2, 1]>({x})",
    "Transpose<perm=[1, 0, 2]>({x})",
    "Gather<axis=1>({x}, shuffle)",
    "Softmax<axis=1>({x})",
    "Softmax({x})",
    "Tanh({x})",
]


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_keep_their_results_and_gain_no_work(seed):
    """All axes have one size, so that a wrong axis gives wrong values rather than an error."""
    rng = np.random.default_rng(seed)
    steps = rng.choice(STEPS, 6)
    body = " ".join(
        f"x{at + 1} = " + step.format(x=f"x{at}", old=f"x{rng.integers(at + 1)}", at=at)
        for at, step in enumerate(steps)
    )
    ending = rng.choice(["MatMul(x6, w6)", *(f"Gather<axis={axis}>(x6, few)" for axis in range(3))])
    shapes = {f"w{at}": (6, 6) for at in range(7)} | {"row": (6,), "column": (6, 1), "few": [4, 1]}
    model = model_of("float[6, 6, 6] x0", f"{body} y = {ending}", **shapes, shuffle=rng.permutation(6))
    assert work_after_passes(model) <= work(fusile.parse_onnx(model), 1)

"""Sizes that a run computes follow the arithmetic of their operators, whatever was guessed about them."""

import itertools
import random

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as rival

import fusile
from tests.oracle import assert_agrees, assert_same, node_model, parse_model, run_onnxruntime

NUMBERS = {f"c{n}".replace("-", "m"): np.int64([n]) for n in (-7, -2, -1, 0, 1, 2, 3, 100, 2**31, 2**32)}
SOURCES = ["Identity(k)", "Shape<end=1>(x)", "Shape<start=1>(x)", "Shape(other)"]
READERS = {
    "pad": "p = Concat<axis=0>(c0, a, b, c1) y = Pad(x, p)",
    "edge": 'p = Concat<axis=0>(a, b) y = Pad<mode="edge">(x, p, "", c1)',
    "slice": "y = Slice(x, a, b, c1)",
    "backwards": "y = Slice(x, a, b, c0, cm2)",
    "reshape": "s = Concat<axis=0>(a, cm1) y = Reshape(x, s)",
    "range": "u = Squeeze(a) v = Squeeze(b) w = Squeeze(c2) y = Range(u, v, w)",
    "gather": "y = Gather(x, a)",
    "tile": "s = Concat<axis=0>(c1, a) y = Tile(x, s)",
}


def arithmetic(draw, name):
    """Nodes that compute one number, which ends up small, from an input or a size."""
    steps = [draw.choice(SOURCES)]
    for _ in range(draw.randrange(3)):
        if draw.random() < 0.6:
            steps.append(f"{draw.choice(['Add', 'Sub', 'Mul', 'Div', 'Mod'])}(@, {draw.choice(['c2', 'c3', 'cm2'])})")
        else:
            code, shift = draw.choice([(2, "c100"), (3, "c100"), (6, "c2147483648"), (6, "c4294967296"), (9, "c0")])
            steps += [f"Add(@, {shift})", f"Add(@, {shift})", f"Cast<to={code}>(@)", "Cast<to=7>(@)"]
    names = [*(f"{name}{at}" for at in range(1, len(steps))), name]
    return " ".join(f"{y} = {step.replace('@', x)}" for step, x, y in zip(steps, ["", *names], names, strict=False))


@pytest.mark.parametrize("reader", READERS)
def test_random_arithmetic(reader):
    draw, compared = random.Random(reader), 0
    for _ in range(12):
        nodes = f"{arithmetic(draw, 'a')} {arithmetic(draw, 'b')} {READERS[reader]}"
        inputs = f"float[{draw.choice(['4, 6', 'R, C'])}] x, int64[1] k, float[N] other"
        model = parse_model(f"g ({inputs}) => (y) {{ {nodes} }}", weights=NUMBERS)
        engine = None  # a model that is invalid in every call may be refused at once
        for k, length in zip(draw.sample(range(-4, 5), 4), draw.sample(range(5), 4), strict=True):
            feeds = {"x": np.arange(24, dtype=np.float32).reshape(4, 6), "k": np.int64([k])}
            feeds["other"] = np.zeros(length, np.float32)
            try:
                expected = run_onnxruntime(model, feeds)
            except (rival.Fail, rival.InvalidArgument, rival.RuntimeException):
                continue
            engine = engine or fusile.compile(model, "ref")
            assert_same(engine.run(feeds), expected)
            compared += 1
    assert compared > 12


def test_a_size_keeps_its_name_in_a_variant_that_knows_the_one_before_it():
    nodes = """n = Shape<start=1>(x) far = Add(n, c4294967296) narrow = Cast<to=6>(far) start = Cast<to=7>(narrow)
        part = Slice(x, start, k, c1) y = Squeeze(part)"""
    model = parse_model(f"g (float[R, C] x, int64[1] k) => (y) {{ {nodes} }}", weights=NUMBERS)
    assert_agrees(model, "ref", {"x": np.ones((4, 6), np.float32), "k": np.int64([2])})


def test_a_computed_minus_one_takes_the_rest_in_reshape():
    nodes = "n = Shape(x) odd = Mod(n, c2) rest = Sub(odd, c2) s = Concat<axis=0>(c3, rest) y = Reshape(x, s)"
    model = parse_model(f"g (float[N] x) => (y) {{ {nodes} }}", weights=NUMBERS)
    assert_agrees(model, "ref", {"x": np.ones(9, np.float32)}, {"x": np.ones(15, np.float32)})


@pytest.mark.parametrize("scale", [0.7, 0.1, 1 / 3, 0.3, 1.1, 2 / 7, 1.5, 0.99999994, 1.9999999, 41 / 47])
def test_resize_floors_the_float32_product(scale):
    model = parse_model('g (float[N] x) => (y) { y = Resize(x, "", scales) }', weights={"scales": np.float32([scale])})
    engine = fusile.compile(model, "ref")
    for size in [*range(10, 50), 94, 1000, 2100]:
        assert len(engine.run({"x": np.zeros(size, np.float32)})[0]) == int(np.float32(scale) * np.float32(size))


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("kind", "attributes"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_a_pooling_window_may_be_larger_than_its_input(kind, attributes, ceil_mode, opset, target, rng):
    calls = [{"x": rng.normal(size=(1, 2, *sizes)).astype(np.float32)} for sizes in [(7, 6), (2, 6), (3, 2)]]
    geometry = {"kernel_shape": [4, 3], "strides": [3, 2], "ceil_mode": ceil_mode}
    assert_agrees(node_model(kind, calls[0], opset=opset, **geometry, **attributes), target, *calls)


@pytest.mark.parametrize(("opset", "node"), [(11, "Squeeze<axes: ints = []>(x)"), (13, "Squeeze(x, none)")])
def test_squeeze_with_empty_axes_drops_every_axis_of_one(opset, node):
    model = parse_model(f"g (float[A, 1, B] x) => (y) {{ y = {node} }}", opset, {"none": np.int64([])})
    sizes = itertools.product([3, 1, 0], [1], [2, 1])
    assert_agrees(model, "ref", *({"x": np.ones(each, np.float32)} for each in sizes))


@pytest.mark.parametrize("declared", ["0, 5", "N, 5", "N, M"])
def test_an_empty_operand_of_concat_may_have_other_sizes(declared, target):
    model = parse_model(f"g (float[{declared}] e, float[R, 3] x) => (y) {{ y = Concat<axis=0>(e, x, e) }}")
    x = np.ones((2, 3), np.float32)
    assert_same(fusile.compile(model, target).run({"e": np.ones((0, 5), np.float32), "x": x}), [x])


def test_a_filled_operand_of_concat_may_not():
    engine = fusile.compile(parse_model("g (float[N, 5] e, float[R, 3] x) => (y) { y = Concat<axis=0>(e, x) }"), "ref")
    with pytest.raises(fusile.FusileError, match="Concat"):
        engine.run({"e": np.ones((1, 5), np.float32), "x": np.ones((2, 3), np.float32)})


@pytest.mark.parametrize("kind", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_a_stash_type_of_zero_is_the_default(kind, rng):
    feeds = {"x": rng.normal(size=(2, 8)).astype(np.float32), "scale": np.ones(8, np.float32)}
    expected = run_onnxruntime(node_model(kind, feeds, outputs=2), feeds)
    assert_same(fusile.compile(node_model(kind, feeds, outputs=2, stash_type=0), "ref").run(feeds), expected)


@pytest.mark.parametrize("past", [0, 2])
def test_unidirectional_attention_with_fewer_queries_than_keys(past, target, rng):
    def feeds(queries, keys):
        sizes = {"q": (1, queries, 8), "k": (1, keys, 8), "v": (1, keys, 8)}
        sizes |= dict.fromkeys(["pk", "pv"] if past else [], (1, 2, past, 4))
        return {name: rng.normal(size=size).astype(np.float32) for name, size in sizes.items()}

    inputs = ["q", "k", "v", *(["", "", "", "pk", "pv"] if past else [])]
    settings = {"outputs": 3 if past else 1, "domain": "com.microsoft", "num_heads": 2, "unidirectional": 1}
    model = node_model("MultiHeadAttention", feeds(3, 5), inputs=inputs, **settings)
    assert_agrees(model, target, feeds(3, 5), feeds(1, 4), feeds(4, 4), feeds(5, 3))


@pytest.mark.parametrize(
    ("steps", "fitting", "unfitting"),
    [
        ("a = Slice(four, zero, end) y = Mul(a, five)", 1, 2),
        ("a = Slice(five, zero, end) b = Concat<axis = 0>(a, one) y = Mul(a, b)", 1, 3),
        ("b = Concat<axis = 0>(x, one) y = Add(b, x)", 1, 2),
        ("b = Concat<axis = 0>(x, one) y = Add(b, x)", 0, 2),
    ],
)
def test_sizes_that_are_never_equal_broadcast_when_one_is_1(target, steps, fitting, unfitting):
    constants = "int64[1] zero = {0}, float[1] one = {7}, float[4] four = {2, 3, 4, 5}, float[5] five = {3, 4, 5, 6, 7}"
    model = parse_model(f"g (float[n] x, int64[1] end) => (y) <{constants}> {{ {steps} }}")
    good, bad = ({"x": np.ones(size, np.float32), "end": np.int64([size])} for size in (fitting, unfitting))
    with pytest.raises(fusile.FusileError, match="cannot be broadcast"):
        assert_agrees(model, target, good).run(bad)
    assert_agrees(model, target, good)

"""The operator suite: every compiled target, at every vector width, against `ref`."""

import dataclasses
import json

import numpy as np
import pytest

import fusile
from fusile.ir.op import all_factories
from fusile.ops import pointwise
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from tests.oracle import assert_same
from tests.programs import program, random_feeds

AWKWARD = (1, 2, 3, 5, 7, 13, 15, 16, 17, 31, 33, 63, 65, 97)  # 1, primes, and one off each tile and vector
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
FLOATS = ("f16", "bf16", "f32", "f64")
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}


def check(compiled, text, calls=8, floor=None, **fixed):
    """Each symbol that is not `fixed` takes awkward sizes, all through one compile."""
    source, rng = program(text), np.random.default_rng(0)
    engine, symbols = compiled(source), sorted(symbol.name for symbol in source.main.symbols)
    for call in range(calls if symbols else 1):
        sizes = {name: int(rng.choice(fixed.get(name, AWKWARD))) for name in symbols}
        feeds = random_feeds(source, call, **sizes)
        for actual, expected in zip(engine.run(feeds), source.evaluate(feeds), strict=True):
            assert_same(actual, expected, TOLERANCES.get(expected.dtype.name, 1e-12), floor)
    assert (engine.host_steps, engine.variants) == ([], 1)


def with_specials(values):
    if "float" in values.dtype.name:
        return np.concatenate(
            [values, np.array([0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5]).astype(values.dtype)]
        )
    limits = [0, 1] if values.dtype == bool else [np.iinfo(values.dtype).min, np.iinfo(values.dtype).max, 0]
    return np.concatenate([values, np.array(limits, values.dtype)])


@pytest.mark.parametrize("dtype", ["f32", "f64", "f16", "i32", "i64", "u8", "bool"])
def test_every_pointwise_operator_on_every_pair_of_special_values(compiled_once, dtype):
    source = program(f"main(a: {dtype}[n, 1], b: {dtype}[n]):\n pass")
    a, b = source.main.parameters.values()
    results = []
    for name, factory in all_factories().items():
        if factory in EMITTERS and factory.__module__ == pointwise.__name__ and not dataclasses.fields(factory):
            for operands in ([a], [a, b], [a, b, a]):
                try:
                    results.append(source.main.add_instruction(fusile.make_op(name), *operands))
                except fusile.FusileError:
                    continue
    source.main.add_return(results)
    values = with_specials(random_feeds(source, n=11)["b"])
    feeds, engine = {"a": values[:, None], "b": values}, compiled_once(source)
    assert len(results) > 8 and engine.host_steps == []
    for result, actual, expected in zip(results, engine.run(feeds), source.evaluate(feeds), strict=True):
        if "float" in expected.dtype.name:
            rounding = 8 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=rounding, atol=1e-37, err_msg=result.op.name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=result.op.name)


@pytest.mark.parametrize("source", [*INTEGERS, *FLOATS, "bool"])
def test_conversions(compiled_once, source):
    x = "abs(x)" if source in FLOATS else "x"  # a negative float has no unsigned value
    results = ", ".join(f"convert({x}, dtype=dtype.{wanted})" for wanted in (*INTEGERS, *FLOATS, "bool"))
    check(compiled_once, f"main(x: {source}[35]):\n return {results}")


CHAINS = {
    "broadcasts": "main(x: f32[a, b, c], y: f32[a, 1, c], z: f32[b, 1]):\n return tanh(add(mul(x, y), z))",
    "transposed": "main(x: f32[a, b], y: f32[b, a]):\n return sub(transpose(x, order=[1, 0]), y)",
    "strided": """main(x: f32[a, 2 * b], y: f32[b]):
        return add(reverse(slice(x, axes=[1], starts=[0], ends=[2 * b], steps=[2]), axes=[0, 1]), y)""",
    "mixed types": """main(x: f16[a, b], i: i64[b], keep: bool[a, 1]):
        return where(keep, x, convert(i, dtype=dtype.f16))""",
    "scalar": "main(x: f32[()], y: f32[1, 1]):\n return exp(x), add(x, y)",
    "softmax along memory": "main(x: f32[a, b, c]):\n return softmax(x, axis=2)",
    "softmax across memory": "main(x: f32[a, b, c]):\n return softmax(x, axis=1)",
    "softmax of halves": "main(x: bf16[a, b]):\n return softmax(x, axis=1)",
    "normalization": """main(x: f32[a, b, c], gain: f32[b, c]):
        centred = sub(x, mul(reduce_sum(x, axes=[1, 2]), literal(f32[()](0.01))))
        return mul(div(centred, sqrt(reduce_sum(mul(centred, centred), axes=[1, 2]))), gain)""",
    "different axes": "main(x: f32[a, b]):\n return add(reduce_max(x, axes=[0]), reduce_min(x, axes=[1]))",
    "different lengths": """main(x: f32[a, b], y: f32[a, c]):
        return add(reduce_max(x, axes=[1]), reduce_max(y, axes=[1]))""",
    "apart": "main(x: i32[a, b, c]):\n return reduce_sum(x, axes=[0, 2]), reduce_prod(x, axes=[1])",
    "everything": """main(x: f64[a, b], y: bool[a, b]):
        return reduce_sum(abs(x), axes=[0, 1]), reduce_max(y, axes=[1])""",
    "twice": "main(x: f32[a, b, c]):\n return reduce_max(exp(reduce_min(x, axes=[2])), axes=[0])",
    "running sums": """main(x: f32[a, b], i: i32[b, c]):
        return cumulative_sum(x, axis=1), cumulative_sum(i, axis=0)""",
    "pick": "main(x: f32[7, 5, a], i: i64[b, 1], j: i32[c]):\n return pick(x, i, j)",
    "gather rows": "main(x: f32[7, a], i: i64[b, c]):\n return gather(x, i)",
    "gather columns": "main(x: i16[a, 5], i: i32[b]):\n return gather(x, i, axis=1)",
    "concat": """main(x: f32[a, b], y: f32[a, c]):
        return concat(relu(x), y, x, axis=1), iota(length=a), sizes(values=[a, b + c])""",
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(compiled, name):
    check(compiled, CHAINS[name])


def test_rows_longer_than_a_task(compiled):
    check(
        compiled,
        "main(x: f32[a, b], y: f32[a, 1]):\n return add(x, y), softmax(x), cumulative_sum(abs(x), axis=1)",
        3,
        a=[2],
        b=[8191, 20011],
    )


def test_empty_tensors(compiled):
    text = """main(x: f32[a, b], w: f32[b, c]):
        return relu(matmul(x, w)), reduce_sum(x, axes=[1]), reduce_max(x, axes=[0]), softmax(x), concat(x, x)"""
    check(compiled, text, 16, a=[0, 3], b=[0, 3], c=[0, 3])
    check(compiled, text.replace("[a, b]", "[3, 0]").replace("[b, c]", "[0, 5]"))


PRODUCTS = {
    "plain": "main(a: f32[m, k], b: f32[k, n]):\n return matmul(a, b)",
    "epilogue": """main(a: f32[2, m, k], b: f32[k, n], bias: f32[n], skip: f32[2, m, n], row: f32[m, 1]):
        return less(add(erf(add(matmul(a, b), bias)), neg(skip)), row), sigmoid(matmul(neg(a), b))""",
    "broadcast": """main(a: f32[m, k], b: f32[k, n], one: f32[1, 1]):
        return matmul(broadcast(one, dims=[m, k]), b), matmul(a, broadcast(one, dims=[k, n]))""",
    "stacks": "main(a: f32[2, 1, m, k], b: f32[3, k, n]):\n return matmul(a, b)",
    "transposed": """main(a: f32[k, m], b: f32[n, k]):
        return transpose(matmul(transpose(a, order=[1, 0]), transpose(b, order=[1, 0])), order=[1, 0])""",
    **{kind: f"main(a: {kind}[m, k], b: {kind}[k, n]):\n return matmul(a, b)" for kind in ("f64", "f16", "i32", "i64")},
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products(compiled, name):
    check(compiled, PRODUCTS[name])


def test_products_of_several_blocks(compiled):
    check(compiled, PRODUCTS["plain"], 4, floor=1031**0.5, m=[145, 301], k=[385, 1031], n=[129, 263])


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
def test_constant_weights_lose_nothing_however_they_are_stored(compiled, stored, rng):
    weights = rng.standard_normal((131, 133)).astype(stored).astype(np.float32)
    source = program("main(x: f32[n, 131]):\n pass")
    source.main.add_instruction(fusile.make_op("matmul"), source.main.parameters["x"], source.main.add_literal(weights))
    np.testing.assert_array_equal(compiled(source).run({"x": np.eye(131, dtype=np.float32)})[0], weights)


ATTENTION = """main(q: f32[2, m, 6, d], k: f32[2, {shared}, n, d], v: f32[2, {shared}, n, 20], mask: f32[2, 1, m, n]):
    keys = transpose(mul(k, literal(f32[()](0.25))), order=[0, 1, 3, 2])
    weights = softmax(add(matmul(transpose(q, order=[0, 2, 1, 3]), keys, repeat={repeat}), mask))
    return tanh(matmul(where(isnan(weights), literal(f32[()](0)), weights), v, repeat={repeat}))"""


WINDOWS = {
    "dense": ("[n, 5, h, w]", "[17, 5, 3, 3]", "pads=[1, 1, 1, 1]"),
    "pointwise": ("[n, 19, h, w]", "[7, 19, 1, 1]", ""),
    "strided": ("[n, 3, h, w]", "[33, 3, 5, 4]", "strides=[2, 3], pads=[2, 0, 3, 3]"),
    "dilated": ("[n, 4, h, w]", "[8, 4, 3, 2]", "dilations=[2, 3], pads=[2, 2, 2, 2]"),
    "deep": ("[1, 150, 5, 4]", "[70, 150, 3, 3]", "pads=[1, 1, 1, 1]"),
    "one channel": ("[n, 1, h, w]", "[5, 1, 3, 3]", "pads=[1, 1, 1, 1]"),
    "one column": ("[n, 6, h, 1]", "[5, 6, 3, 3]", "pads=[1, 1, 1, 1]"),
    "one pixel": ("[2, 3, 1, 1]", "[3, 1, 3, 3]", "groups=3, pads=[1, 1, 1, 1]"),
    "grouped": ("[n, 6, h, w]", "[15, 2, 3, 3]", "groups=3, pads=[1, 1, 1, 1]"),
    "multiplier": ("[n, 3, h, w]", "[6, 1, 2, 2]", "groups=3, pads=[1, 1, 0, 0]"),
    "depthwise": ("[n, 19, h, w]", "[19, 1, 3, 3]", "groups=19, pads=[1, 1, 1, 1]"),
    "depthwise fixed": ("[2, 33, 9, 13]", "[33, 1, 5, 5]", "groups=33, strides=[2, 2], pads=[2, 2, 2, 2]"),
    "depthwise long": ("[n, 3, w]", "[3, 1, 9]", "groups=3, dilations=[2], pads=[9, 8]"),
    "1-D": ("[n, 9, w]", "[11, 9, 5]", "dilations=[3], pads=[6, 6]"),
    "3-D": ("[1, 4, 3, h, w]", "[9, 4, 2, 3, 3]", "strides=[1, 2, 1], pads=[0, 1, 1, 1, 1, 1]"),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_convolutions(compiled, name):
    x, weights, attributes = WINDOWS[name]
    text = f"main(x: f32{x}, weights: f32{weights}):\n return relu(convolution(x, weights, {attributes}))"
    terms = np.prod(json.loads(weights)[1:])
    check(compiled, text, 5, floor=terms**0.5, n=[1, 2], h=AWKWARD[:9], w=AWKWARD[:11])


@pytest.mark.parametrize(("kind", "dtype"), [("max", "f32"), ("sum", "f32"), ("max", "i8"), ("max", "f16")])
def test_pools(compiled, kind, dtype):
    pool = f"{kind}_pool(x, window=[3, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 1, 1, 1])"
    check(compiled, f"main(x: {dtype}[2, c, h, w]):\n return {pool}", 5, h=AWKWARD[:6])


@pytest.mark.parametrize(("pixels", "channels", "taps"), [("f32", "c", "4"), ("u8", "3", "t"), ("f16", "1", "2")])
def test_blends_with_taps_inside_and_outside(compiled, pixels, channels, taps):
    tables = f"i: i64[{taps}, 2, p], a: f32[{taps}, 2, p], j: i32[3, 2, p], b: f32[3, 2, p]"
    text = f"main(x: {pixels}[2, h, 3, {channels}], {tables}):\n return blend(x, i, a, j, b)"
    check(compiled, text, calls=3, floor=100 if pixels == "u8" else 1, h=[1, 2, 5], t=[1, 6], p=[1, 7])


def test_a_blend_of_very_many_channels_is_shared_out(compiled_once):
    text = "main(x: f32[1, 3, c], i: i64[t, 1, 2], a: f32[t, 1, 2]):\n return blend(x, i, a)"
    check(compiled_once, text, calls=4, floor=1, c=[4096, 9001], t=[5])

"""Chains that read the rows of a gather where they lie."""

import numpy as np
import pytest

import fusile
from fusile import FusileError
from tests.oracle import assert_compiled_once, parse_model
from tests.programs import compile_for, launched, program, random_feeds
from tests.targets.test_operators import check

HEADER = "main(t: f32[v, d], u: f16[2, v, 9], i: i64[b, n], j: i32[n], x: f32[b, n, d]):\n "
FUSED = {
    "bag": "return reduce_sum(gather(t, i), axes=[1])",
    "bags in columns": "return reduce_sum(gather(t, i), axes=[0])",
    "weighted bag": "return reduce_max(mul(gather(t, i), x), axes=[0, 1])",
    "norm": "e = add(gather(t, i), x)\n return e, sub(e, reduce_sum(e, axes=[2]))",
    "twice": "g = gather(t, j)\n return mul(g, g)",
    "one table": "return sub(gather(t, j), gather(t, neg(j)))",
    "inner axis": "return exp(gather(u, i, axis=1))",
    "one row": "return exp(gather(t, literal(i64[()](-2))))",
    "in place": "w = neg(t)\n return add(w, gather(w, sub(literal(i64[()](-1)), iota(length=v))))",
    "turned": "return add(transpose(x, order=[1, 0, 2]), gather(t, transpose(i, order=[1, 0])))",
}
APART = {
    "read elsewhere": "g = gather(t, i)\n return g, exp(g)",
    "broadcast": "return add(gather(t, j), x)",
    "single elements": "return exp(gather(x, j, axis=2))",
}


@pytest.mark.parametrize("name", FUSED | APART)
def test_results_and_kernels(compiled, name):
    text = HEADER + (FUSED | APART)[name]
    check(compiled, text, 5, floor=4, v=[4, 50], d=[4, 8, 21, 64], b=[1, 3], n=[1, 7, 70])
    source = program(text)
    assert ("gather" in launched(compiled(source), random_feeds(source, default=4))) == (name in APART)


@pytest.mark.parametrize("width", [0, 16])
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_a_bad_index_is_still_the_gathers_error(width, index):
    model = parse_model("g (float[5, d] t, int64[1, 2] ids) => (y) { [bag] g = Gather(t, ids) y = ReduceSum(g) }")
    feeds = {"t": np.ones((5, width), np.float32), "ids": np.array([[0, index]])}
    complaint = f"'bag': index {index} is outside axis 0, which has size 5. It comes from the input 'ids'"
    with pytest.raises(FusileError, match=complaint):
        fusile.compile(model).run(feeds)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_stores_no_neighbours(mode, rng):
    weights = {"w": rng.standard_normal((16, 3, 1, 1), np.float32), "s": np.float32([1, 1, 2.5, 2])}
    body = f'c = Conv(x, w) y = Resize<mode="{mode}">(c, , s)'
    model = parse_model(f"g (float[n, 3, h, w0] x) => (y) {{ {body} }}", weights=weights)
    calls = [{"x": rng.standard_normal(dims, np.float32)} for dims in ((1, 3, 4, 5), (2, 3, 10, 2))]
    assert_compiled_once(model, "cpu", *calls)
    assert "gather" not in launched(compile_for(model), calls[0])

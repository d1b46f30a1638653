"""The kernels that scatter, sort and draw."""

import math

import numpy as np
import pytest

import fusile
from fusile.targets.gpu.kernels import selection
from fusile.targets.gpu.planning.plans import Plan, power_of_two
from tests.oracle import assert_compiled_once, assert_same, node_model, parse_model
from tests.programs import compile_for_gpu, program, random_feeds
from tests.targets.test_operators import check
from tests.targets.test_sampling_and_sorting import awkward_rows


@pytest.mark.parametrize(
    ("dtype", "combine"),
    [("f32", ""), ("bool", ""), ("f32", "add"), ("i64", "add"), ("i32", "min"), ("u32", "max"), ("f32", "max"),
     ("f16", "add"), ("i8", "mul"), ("bool", "min")],
)  # fmt: skip
def test_updates_that_meet(dtype, combine):
    """Few slots take many updates, by each method: claims, atomics and lists."""
    text = f"""main(x: {dtype}[4, 5, c], u: {dtype}[a, b, c], i: i64[a, 1], j: i32[a, b]):
        return scatter(x, u, i, j, combine="{combine}")"""
    check(compile_for_gpu, text, 5, floor=16 if dtype == "f16" else 4, a=[0, 1, 7, 13], b=[1, 9], c=[0, 1, 5, 17])


SCATTERS = {
    "in place": "main(x: f32[5, c], u: f32[a, c], i: i64[a]):\n return exp(scatter(neg(x), u, i))",
    "one point": 'main(x: f32[5], u: f32[()], i: i64[()]):\n return scatter(x, u, i), scatter(x, u, i, combine="mul")',
    "views": """main(x: f32[c, 4], u: f32[1], i: i32[a]):
        turned = transpose(x, order=[1, 0])
        same = broadcast(u, dims=[a, c])
        return scatter(turned, same, reverse(i, axes=[0])), scatter(turned, same, i, combine="min")""",
    "empty rows": 'main(x: f32[4, 0, 2], u: f32[a, 0, 2], i: i32[a]):\n return scatter(x, u, i, combine="add")',
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name):
    check(compile_for_gpu, SCATTERS[name], 3)


@pytest.mark.parametrize("combine", ["", "add", "mul"])
def test_a_scatter_out_of_range_is_the_error_that_ref_gives(combine):
    source = program(
        f'main(x: f32[4, 5], u: f32[3], i: i64[3], j: i64[3]):\n return scatter(x, u, i, j, combine="{combine}")'
    )
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    for bad in (5, -(2**40)):
        with pytest.raises(fusile.FusileError, match=f"index {bad} is outside axis 1"):
            engine.run(feeds | {"j": np.array([0, bad, 1])})
        assert_same(engine.run(feeds), source.evaluate(feeds))


def test_non_zero(rng):
    calls = [{"x": rng.integers(0, 2, dims).astype(np.float32) * scale} for dims, scale in [((9, 70), 1), ((2, 3), 0)]]
    assert_compiled_once(node_model("NonZero", calls[0]), "gpu", *calls)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", True), ("float64", False), ("float16", False), ("int8", True), ("uint64", False)]
)
def test_any_share_of_a_row_is_found_in_order(dtype, largest, rng):
    short = np.dtype(dtype).kind + str(8 * np.dtype(dtype).itemsize)
    source = program(
        f"main(x: {short}[rows, n], k: u8[k]):\n return top_indices(x, axis=1, count=k, largest={largest})"
    )
    engine = compile_for_gpu(source)
    for rows, length, count in [(3, 1, 1), (2, 5, 0), (0, 40, 40), (2, 0, 0), (3, 64, 33), (2, 70, 70), (1, 1100, 50)]:
        for x in awkward_rows(rng, (rows, length), dtype):
            feeds = {"x": x, "k": np.zeros(count, np.uint8)}
            assert_same(engine.run(feeds), source.evaluate(feeds))
    assert engine.host_steps == []


@pytest.mark.parametrize("count", [1, 5, 150])
def test_a_sort_in_many_phases_and_programs(count, monkeypatch):
    monkeypatch.setattr(selection, "_WAYS", 4)
    monkeypatch.setattr(selection, "merge_plans", lambda rows, length, arch: [Plan(256, 2, power_of_two(length))])
    text = f"""main(x: i32[150, n], y: f32[1, n]):
        return top_indices(x, axis=0, count={count}), top_indices(broadcast(y, dims=[150, n]), axis=0, count={count})"""
    check(compile_for_gpu, text, 1, n=[3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_have_their_distribution_and_are_independent(dtype):
    count = 8192
    model = parse_model(
        f"""g ({"float" if dtype is np.float32 else "double"}[n] x) => (u, v, z) {{
            u = RandomUniformLike<seed = 1.0>(x)
            v = RandomUniformLike<seed = 2.0>(x)
            z = RandomNormalLike<seed = 3.0>(x)
        }}"""
    )
    engine = compile_for_gpu(model)
    draws = [draw for _ in range(3) for draw in engine.run({"x": np.zeros(count, dtype)})]  # the third is a replay
    u, _, z = draws[-3:]
    assert engine.host_steps == [] and u.min() >= 0 and u.max() < 1
    for quantiles in (u, np.vectorize(math.erf)(z / math.sqrt(2)) / 2 + 0.5):  # Kolmogorov's test, at 1 in 1000
        assert np.abs(np.sort(quantiles) - np.arange(count) / count).max() < 1.95 / math.sqrt(count)
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 4 / math.sqrt(count)
    assert (u == u.astype(np.float32)).all() == (dtype is np.float32)

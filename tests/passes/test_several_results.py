"""Kernels of several results: which are formed, what they give, and where their results lie."""

import pytest

from fusile import FusileError, Program, passes
from fusile.ops.memory import operands_of, results_of
from fusile.passes.forget_buffers import forget_buffers
from tests.oracle import assert_same
from tests.programs import assert_leaves_alone, assert_rewrites, names, program, random_feeds
from tests.targets.test_operators import check

NORM = """main(x: {0}[a, b], skip: {0}[a, b], gain: {0}[{2}]):
    total = add(x, skip)
    centred = sub(total, reduce_max(total, axes=[{1}]))
    return mul(div(centred, sqrt(add(reduce_sum(mul(centred, centred), axes=[{1}]), abs(gain)))), gain), total"""
CELL = """main(gates: f32[a, 4 * b], c: f32[a, b], h: f32[a, b], live: bool[a, 1]):
    entering = sigmoid(slice(gates, axes=[1], starts=[0], ends=[b]))
    leaving = sigmoid(slice(gates, axes=[1], starts=[b], ends=[2 * b]))
    staying = sigmoid(slice(gates, axes=[1], starts=[2 * b], ends=[3 * b]))
    cell = add(mul(staying, c), mul(entering, tanh(slice(gates, axes=[1], starts=[3 * b], ends=[4 * b]))))
    return where(live, mul(leaving, tanh(cell)), h), where(live, cell, c)"""
ONE_KERNEL = {
    "norm": NORM.format("f32", 1, "()"),
    "norm across memory": NORM.format("f32", 0, "()"),
    "norm of halves": NORM.format("f16", 1, "()"),
    "cell": CELL,
    "mixed types": """main(x: f32[a, b]):
        y = mul(x, x)
        return convert(y, dtype=dtype.f64), less(y, x), y""",
}
# Products stand before and after, so that the operands are dead and the results are not outputs.
IN_THE_MIDDLE = """main(x: f32[a, b], y: f32[a, b], w: f32[b, b]):
    left = matmul(x, w)
    right = matmul(y, w)
    u = cumulative_sum(left, axis=0)
    v = cumulative_sum(right, axis=1)
    {}
    return matmul(first, w), matmul(second, w)"""


def kernels(engine, source):
    events = []
    engine._trace(random_feeds(source), events.append)
    return [event.instruction for event in events if event.instruction.op.name.startswith(("lowered", "inplace"))]


def test_a_value_that_is_also_read_later_becomes_a_result():
    assert_rewrites(
        passes.fuse,
        before="""main(x: f32[n, 4]):
    y = exp(x)
    return div(y, reduce_sum(y, axes=[1])), y""",
        after="""body(p0: f32[n, 4]):
    y = exp(p0)
    return y, div(y, reduce_sum(y, axes=[1]))

main(x: f32[n, 4]):
    both = fused(x, body=body, order=[0, 1])
    y = element(both, index=0)
    return element(both, index=1), y""",
    )


@pytest.mark.parametrize(
    "readers",
    [
        "return matmul(y, y), neg(y)",  # needed sooner
        "return add(y, transpose(y, order=[1, 0]))",  # read at other places
        "return add(y, z), y",  # it would be computed again for each copy
        "return reduce_sum(y, axes=[0, 1]), y",  # one thread would compute all of it
    ],
)
def test_look_alikes_stay_apart(readers):
    assert_leaves_alone(passes.fuse, f"main(x: f32[n, n], z: f32[3, n, n]):\n y = exp(x)\n {readers}")


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_gives_all_results(compiled, name):
    check(compiled, ONE_KERNEL[name], 5)
    source = program(ONE_KERNEL[name])
    [kernel] = [at for at in kernels(compiled(source), source) if at.op.result_count > 1 or at.dims]
    assert len(results_of(kernel)) == len(source.main.results)


@pytest.mark.parametrize(
    ("steps", "overwritten"),
    [
        ("first = add(u, v)\n    second = mul(first, u)", 2),
        ("first = add(u, v)\n    second = softmax(first)", 2),
        ("first = add(u, v)\n    second = mul(softmax(first), u)", 1),  # the sum is stored before `u` is read again
        ("first = neg(u)\n    second = mul(first, u)", 1),
    ],
)
def test_results_overwrite_dead_operands(compiled_once, steps, overwritten):
    source = program(IN_THE_MIDDLE.format(steps))
    engine = compiled_once(source)
    [kernel] = [at for at in kernels(engine, source) if at.op.result_count > 1]
    assert len(set(results_of(kernel)) & set(operands_of(kernel))) == overwritten
    feeds = random_feeds(source, a=5, b=37)
    feeds = {name: value / 8 for name, value in feeds.items()}
    assert_same(engine.run(feeds), source.evaluate(feeds), 1e-4)


def test_results_are_written_straight_into_a_concat(compiled_once):
    text = "main(x: f32[a, b]):\n y = exp(x)\n return concat(neg(y), y, axis=1)"
    check(compiled_once, text, 3)
    assert len(kernels(compiled_once(source := program(text)), source)) == 1


@pytest.mark.parametrize("last", range(1, 6))
def test_every_stage_is_evaluated_printed_and_undone(last):
    source = program(IN_THE_MIDDLE.format("first = add(u, v)\n    second = mul(first, u)"))
    feeds = random_feeds(source)
    expected = source.evaluate(feeds)
    steps = [passes.fuse, passes.lowering, passes.inplace, passes.eliminate_concat, passes.plan_memory]
    passes.run_passes(source.main, steps[:last], validate=True)
    assert ("written" if last > 1 else "element") in names(source)
    assert_same(Program.from_text(source.to_text()).evaluate(feeds), expected)
    passes.run_passes(source.main, [forget_buffers], validate=True)
    assert not {"written", "element", "fused"} & set(names(source))
    assert_same(source.evaluate(feeds), expected)


def test_results_of_unequal_dimensions_are_refused():
    with pytest.raises(FusileError, match="equal dimensions"):
        program("body(p: f32[4]):\n return p, reduce_sum(p, axes=[0])\n\nmain(x: f32[4]):\n return fused(x, body=body)")

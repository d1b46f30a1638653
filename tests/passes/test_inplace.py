import numpy as np
import pytest

import fusile
from fusile import passes
from tests.oracle import assert_same
from tests.programs import names, program, random_feeds


def in_place(text, target="ref", **options):
    """What each in-place instruction overwrites, by its operator's name. The values must not change."""
    source = program(text)
    feeds = random_feeds(source)
    expected, kept = source.evaluate(feeds), {name: value.copy() for name, value in feeds.items()}
    passes.inplace(source.main, **options)
    assert_same(fusile.compile(source, target).run(feeds), expected)
    assert_same(list(feeds.values()), list(kept.values()), 0)
    chosen = [(at.op.op.name, at.op.operand) for at in source.main if at.op.name.startswith("inplace.")]
    assert len(chosen) == len(dict(chosen)) and not set(dict(chosen)) & set(names(source))
    return dict(chosen)


@pytest.mark.parametrize(
    ("left", "right", "sides"),
    [([2, 2], [2, 2], {0, 1}), ([2, 2], [1, 2], {0}), ([2, 2], [2], {0}), ([1, 2], [2, 2], {1}), ([2], [2, 2], {1})],
)
def test_add_takes_an_operand_of_the_results_size(left, right, sides, target):
    chosen = in_place(f"main(a: f32{left}, b: f32{right}):\n return add(a, b)", target, donate=["a", "b"])
    assert chosen["add"] in sides


def test_the_choice_shows_in_the_ir_and_values_are_unchanged(target):
    source = program("main(a: f32[2], b: f32[2, 2]):\n return add(a, b)")
    passes.inplace(source.main, donate=["a", "b"])
    assert "inplace.add(a, b, operand=1)" in str(source)
    assert fusile.compile(source, target).run({"a": [2, 3], "b": [[1, 2], [3, 4]]})[0].tolist() == [[3, 5], [5, 7]]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("relu", ["relu", "identity"])
@pytest.mark.parametrize("between", ["c", "identity(reshape(reshape(c, dims=[-1]), dims=[1, 2, 4, 4]))"])
def test_the_side_of_a_convolution_wins(side, relu, between, target):
    operands = [between, "exp(y)"][:: 1 - 2 * side]
    text = f"""
        main(x: f32[1, 2, 4, 4], y: f32[1, 2, 4, 4], w: f32[2, 2, 1, 1]):
            c = convolution(x, w)
            return convolution({relu}(add({", ".join(operands)})), w)"""
    assert in_place(text, target)["add"] == side


def test_the_user_can_override_the_priority():
    text = "main(x: f32[2, 2]):\n return add(exp(x), matmul(x, x))"
    assert in_place(text) == {"add": 1}
    assert in_place(text, priority=lambda at, operand: 5 - operand) == {"add": 0}
    assert in_place(text, priority=lambda at, operand: 0) == {}


def rows(value, start, end):
    return f"slice({value}, axes=[0], starts=[{start}], ends=[{end}])"


@pytest.mark.parametrize(
    "ending",
    [
        "return add(x, x)",
        "return add(literal(f32[4](1, 2, 3, 4)), reduce_sum(x, axes=[0, 1]))",
        "return add(t, x), t",
        "return add(t, x), reduce_sum(t, axes=[0])",
        "return add(t, x), transpose(t, order=[1, 0])",
        "return add(t, transpose(t, order=[1, 0]))",
        "return add(t, reverse(t, axes=[1]))",
        f"return add({rows('t', 0, 3)}, {rows('t', 1, 4)})",
        f"return add(t, {rows('t', 1, 2)})",
        f"return neg({rows('t', 0, 2)}), {rows('t', 1, 3)}",
        "return less(t, x)",
        "return neg(broadcast(t, dims=[2, 4, 4]))",
    ],
)
def test_what_is_never_overwritten(ending):
    chosen = in_place(f"main(x: f32[4, 4]):\n t = exp(x)\n {ending}")
    assert chosen == {}


@pytest.mark.parametrize(
    "ending",
    [
        f"return add({rows('t', 0, 2)}, {rows('t', 2, 4)})",
        f"return add({rows('t', 0, 2)}, y), {rows('t', 2, 4)}",
        "return add(t, t)",
    ],
)
def test_disjoint_slices_and_the_same_view_are_no_obstacle(ending, target):
    assert in_place(f"main(x: f32[4, 4], y: f32[4]):\n t = exp(x)\n {ending}", target) == {"add": 0}


DONATION = program(
    "main(x: f32[n], y: f32[n]):\n t = add(x, y)\n return reduce_sum(t, axes=[0]), reduce_max(mul(t, y), axes=[0])"
)


def test_only_a_donated_input_is_overwritten():
    for donate, after in [((), [1, 2]), (["x"], [11, 22])]:
        x, y = np.float32([1, 2]), np.float32([10, 20])
        assert [result.item() for result in fusile.compile(DONATION, donate=donate).run({"x": x, "y": y})] == [33, 440]
        assert (x.tolist(), y.tolist()) == (after, [10, 20])


def test_a_donated_array_that_is_shared_or_read_only_is_spared(target):
    engine, x = fusile.compile(DONATION, target, donate=["x"]), np.float32([1, 2])
    assert [result.item() for result in engine.run({"x": x, "y": x})] == [6, 8]
    x.flags.writeable = False
    assert [result.item() for result in engine.run({"x": x, "y": x.copy()})] == [6, 8]
    assert x.tolist() == [1, 2]


def test_donating_an_unknown_input_is_an_error():
    with pytest.raises(fusile.FusileError, match=r"Cannot donate \['z'\]"):
        fusile.compile(DONATION, donate=["z"])


@pytest.mark.parametrize("side", [0, 1])
def test_the_cpu_overwrites_the_operand_that_was_chosen(side):
    source = program("main(a: f32[4], b: f32[4]):\n return reduce_sum(add(a, b), axes=[0])")
    passes.inplace(source.main, donate=["a", "b"], priority=lambda at, operand: 1 + (operand == side))
    feeds = {"a": np.full(4, 1, np.float32), "b": np.full(4, 2, np.float32)}
    assert fusile.compile(source, donate=["a", "b"]).run(feeds)[0].item() == 12
    assert [x[0] for x in feeds.values()] == [[3, 2], [1, 3]][side]

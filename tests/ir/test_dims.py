import itertools
import operator
import random

import pytest

from fusile import Dim, FusileError
from fusile.ir.dims import at_most, bounds, floor_divide, maximum, minimum, substitute, value_of
from fusile.ir.formulas import compile_formulas

n, m = Dim("n"), Dim("m", min=1, max=6)


def test_equal_sizes_compare_equal():
    assert (n + m) * (n - m) == n * n - m * m
    assert n + 1 - n == 1
    assert (768 * n * m) // (64 * m) == 12 * n
    assert (9 * (n + m) * 64) // (n + m) == 576
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert (4 * n + 3) % 4 == 3
    assert n != m


def test_bounds_decide_minimum_and_maximum():
    assert minimum(m, 6) == m
    assert maximum(n + 1, 0) == n + 1
    assert m // 7 == 0
    assert at_most(minimum(n, 512), n)
    assert at_most(n // 4 * 4, n)
    assert not at_most(n, m)


@pytest.mark.parametrize("limits", [{"min": 3, "max": 2}, {"min": -1}, {"max": 4, "optimals": [5]}, {"max": 2.5}])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(FusileError, match="Dim"):
        Dim("x", **limits)


def random_size(rng, depth):
    """A size, and a plain Python function that computes it."""
    if depth == 0:
        leaf = rng.choice([n, m, rng.randint(-4, 9)])
        return leaf, lambda values: leaf if isinstance(leaf, int) else values[leaf.name]
    symbolic, plain = rng.choice(
        [
            *((function, function) for function in (operator.add, operator.sub, operator.mul)),
            (floor_divide, lambda a, b: a // b),
            (minimum, min),
            (maximum, max),
        ]
    )
    (a, f), (b, g) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    if symbolic is floor_divide and bounds(b)[0] < 1:
        return a, f
    return symbolic(a, b), lambda values: plain(f(values), g(values))


@pytest.mark.parametrize("seed", range(10))
def test_normal_forms_bounds_and_proofs_hold_for_all_values(seed):
    rng = random.Random(seed)
    for _ in range(40):
        (a, f), (b, g) = random_size(rng, 3), random_size(rng, 2)
        both = compile_formulas([a, b])
        for values in ({"n": x, "m": y} for x, y in itertools.product((0, 1, 2, 7, 40), (1, 2, 6))):
            assert value_of(a, values) == substitute(a, values) == both(values)[0] == f(values)
            assert bounds(a)[0] <= f(values) <= bounds(a)[1]
            assert not at_most(a, b) or f(values) <= g(values)

"""Random graphs of views, shared values, broadcasts and several outputs mean the same with and without each pass."""

import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from fusile import Dim, FusileError, Program, Shape, make_op, passes
from fusile.ir.builtins import POISON
from fusile.ir.dtypes import INT32
from fusile.ir.evaluate import evaluate
from fusile.ir.validate import validate
from fusile.ops.memory import InPlace
from fusile.ops.pointwise import Pointwise
from fusile.passes.runner import pass_name
from fusile.targets import Options, cpu
from fusile.targets.cpu.runtime import sequencing
from fusile.targets.cpu.runtime.system import System
from tests.oracle import assert_same
from tests.programs import compile_for, random_feeds

PASSES = [pass_name(step) for step in cpu.Target(Options()).passes()]
# A copy that is dropped leaves buffers stale, so these two come as a pair.
NEEDS = {"eliminate_contiguous": "adjust_allocation"}


def random_op(rng, x):
    """An operator for `x`, and how many operands it takes."""
    rank, axis = x.shape.rank, rng.randrange(x.shape.rank)
    size = x.dims[axis]
    start, end = sorted(rng.sample(range(size + 1), 2)) if isinstance(size, int) else (0, size)
    merged = [*x.dims[:axis], -1, *x.dims[axis + 2 :]]
    return rng.choice(
        [
            *((make_op(name), 1) for name in ("tanh", "neg", "relu", "identity", "contiguous")),
            *((make_op(name), 2) for name in ("add", "add", "sub", "mul", "max", "matmul")),
            (make_op("transpose", order=rng.sample(range(rank), rank)), 1),
            (make_op("slice", axes=[axis], starts=[start], ends=[end], steps=[rng.choice([1, 1, 2])]), 1),
            (make_op("slice", axes=[axis], starts=[size // 2], ends=[size]), 1),
            (make_op("reverse", axes=[axis]), 1),
            (make_op("reshape", dims=rng.choice([merged, [*x.dims[:axis], 1, *x.dims[axis:]]])), 1),
            (make_op("broadcast", dims=[4 if dim == 1 else dim for dim in x.dims]), 1),
            (make_op("concat", axis=axis), rng.randint(2, 3)),
            (make_op("concat", axis=axis), 2),
            (make_op(rng.choice(["reduce_sum", "reduce_max"]), axes=[axis]), 1),
            (make_op("softmax", axis=axis), 1),
            (make_op("max_pool", window=[2], pads=[1, 0]), 1),
            (make_op("convolution", pads=[2, 1]), 2),
        ]
    )


def random_program(seed):
    rng, built = random.Random(seed), Program()
    main, n = built.main, rng.choice([2, Dim("n", min=2)])
    shapes = [[n, 4, 4], [n, 4, 4], [4, 4], [4, 1]]
    values = [main.add_parameter(f"x{at}", Shape("float32", dims)) for at, dims in enumerate(shapes)]
    values += [
        main.add_literal(np.random.default_rng(seed).standard_normal(dims, np.float32)) for dims in [(4, 4, 4), (1,)]
    ]
    while len(values) < 26:
        x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
        op, count = random_op(rng, x)
        with suppress(FusileError):
            new = op(*rng.sample([x, *rng.choices(values, k=count - 1)], count))
            if not new.guards and new.shape.rank <= 4 and 0 not in new.dims:
                values.append(main.insert(new))
    leaves = [value for value in values[6:] if not value.readers]
    main.add_return([*leaves, *rng.choices(values, k=2)])
    return built


def without(skipped):
    class Target(cpu.Target):
        def passes(self):
            return [step for step in super().passes() if skipped not in (pass_name(step), NEEDS.get(pass_name(step)))]

    return Target


@pytest.mark.parametrize("seed", range(60))
def test_the_evaluator_agrees_after_every_pass(seed):
    """Its buffers and arenas start out as NaN."""
    source = random_program(seed)
    feeds = random_feeds(source, seed)
    expected = source.evaluate(feeds)
    source.main.donate(["x1"])

    def check(name, module):
        assert_same(evaluate(module, list(feeds.values())), expected, 1e-4)

    skipped = [None, "fuse", "simplify"][seed % 3]
    passes.run_passes(source.main, without(skipped)(Options()).passes(), validate=True, observe=check)


@pytest.mark.parametrize("seed", range(100, 140))
def test_inplace_alone(seed):
    source = random_program(seed)
    feeds = random_feeds(source, seed)
    expected = source.evaluate(feeds)
    passes.inplace(source.main, donate=["x0", "x2"])
    validate(source.main)
    assert_same(source.evaluate(feeds), expected)


PUBLIC = [name for name in passes.__all__ if name not in ("AllocationModel", "run_passes")]


@pytest.mark.parametrize("earlier", PUBLIC)
@pytest.mark.parametrize("late", ["inplace", "lowering eliminate_concat", "lowering plan_memory"])
def test_any_pass_may_follow_those_that_share_memory(late, earlier):
    for seed in (217, 241, 561, 643):
        source = random_program(seed)
        feeds = random_feeds(source, seed)
        expected = source.evaluate(feeds)
        passes.run_passes(source.main, [getattr(passes, name) for name in (*late.split(), earlier)], validate=True)
        assert_same(source.evaluate(feeds), expected, 1e-2 if earlier == "lower_precision" else 1e-4)  # it is lossy


LOWERING = "auto_contiguous lowering eliminate_contiguous replace_allocate adjust_allocation"
OWN_BUFFERS = ["inplace", "fuse lowering eliminate_concat inplace", f"{LOWERING} inplace plan_memory", "lowering"]


@pytest.mark.parametrize("seed", [171, 381, *range(400, 410)])
def test_the_cpu_keeps_the_buffers_that_the_user_has_chosen(seed, compilations):
    source = random_program(seed)
    feeds = random_feeds(source, seed)
    expected, kept = source.evaluate(feeds), feeds["x0"].copy()
    source.main.donate(["x0", "x1"])
    passes.run_passes(source.main, [getattr(passes, name) for name in OWN_BUFFERS[seed % 4].split()])
    assert_same(compile_for(source, donate=["x1"]).run(feeds), expected, 1e-4)
    np.testing.assert_array_equal(feeds["x0"], kept)
    chosen, compiled = (
        Counter(at.op for at in module if isinstance(at.op, InPlace) and isinstance(at.op.op, Pointwise))
        for module in (source.main, *compilations)
    )
    assert chosen == compiled


@pytest.fixture
def poisoned_arenas(monkeypatch):
    allocate = System.allocate

    def poisoned(system, size):
        memory = allocate(system, size)
        system.k.call("memset", [memory, system.k.constant(POISON, INT32), size], "ptr")
        return memory

    monkeypatch.setattr(System, "allocate", poisoned)
    monkeypatch.setattr(sequencing, "grow_block", sequencing.grow_block.__wrapped__)


@pytest.mark.usefixtures("poisoned_arenas")
@pytest.mark.parametrize("skipped", [None, *PASSES])
@pytest.mark.parametrize("seed", range(3))
def test_the_cpu_agrees_without_any_one_pass(skipped, seed):
    source = random_program(1000 + seed + 3 * [None, *PASSES].index(skipped))
    engine = compile_for(source, target_type=without(skipped), donate=["x1"])
    for size in (2, 5):
        feeds = random_feeds(source, seed, size)
        expected, kept = source.evaluate(feeds), feeds["x0"].copy()
        assert_same(engine.run(feeds), expected, 1e-4)
        np.testing.assert_array_equal(feeds["x0"], kept)

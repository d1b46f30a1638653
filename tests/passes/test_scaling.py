"""Eight times the instructions cost the passes about eight times the work."""

import cProfile
import pstats
from functools import reduce

import numpy as np
import pytest

from fusile import Dim, Program, Shape, make_op, passes
from fusile.targets import Options, cpu


def chain(x, parts):
    turn = make_op("transpose", order=[1, 0])
    return reduce(lambda y, _: turn(make_op("add")(make_op("neg")(y), make_op("relu")(y))), parts, x)


def wide(x, parts):
    return make_op("concat", axis=1)(*parts)


def nested(x, parts):
    return reduce(make_op("concat", axis=1), parts)


def calls_in_passes(join, count):
    """Unlike time, a count of calls is the same in every run."""
    main = Program().main
    x = main.add_parameter("x", Shape("float32", [Dim("n"), 8]))
    parts = [main.add_instruction(make_op("mul"), x, main.add_literal(np.float32(at + 2))) for at in range(count)]
    main.insert(join(x, parts))
    steps = cpu.Target(Options()).passes()
    with cProfile.Profile() as profile:
        passes.run_passes(main, steps)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("join", [chain, wide, nested])
def test_work_grows_with_the_instructions(join):
    assert calls_in_passes(join, 240) < 11 * calls_in_passes(join, 30)


def test_planning_grows_with_the_buffers_that_are_live_at_once():
    def calls(count):
        main = Program().main
        x = main.add_parameter("x", Shape("float32", [Dim("n"), 16]))
        main.insert(reduce(make_op("add"), [main.add_instruction(make_op("neg"), x) for _ in range(count)]))
        passes.lowering(main)
        with cProfile.Profile() as profile:
            passes.plan_memory(main)
        return pstats.Stats(profile).total_calls

    assert calls(800) < 4.4 * calls(200)

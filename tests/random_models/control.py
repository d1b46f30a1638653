"""The family of nodes that have bodies."""

import numpy as np
from onnx import helper

from tests.random_models.arithmetic import binary, reduce, unary
from tests.random_models.drift import BOOL, I64, Tensor
from tests.random_models.graph import code, grow, info, needed
from tests.random_models.layers import conv, matmul, norm, pool
from tests.random_models.movement import concat, view


def body(g, parameters, finish):
    """A subgraph of random nodes, and the outer tensors that it reads."""
    outer = g.steps, g.pool
    g.steps, g.pool, g.depth = [], g.pool + [x for x in parameters if x.dtype.kind == "f"], g.depth + 1
    try:
        grow(
            g,
            g.between(1, 2),
            [unary, binary, binary, matmul, norm, reduce, view, concat, conv, pool] + [control] * (g.depth < 2),
        )
        results = finish()
        steps = needed(g.steps, results)
    finally:
        (g.steps, g.pool), g.depth = outer, g.depth - 1
    own = {*parameters, *(y for step in steps for y in step.writes)}
    reads = list(dict.fromkeys(x for step in steps for x in step.reads if x not in own))
    graph = helper.make_graph(
        [step.node for step in steps], g.name("body"), list(map(info, parameters)), list(map(info, results))
    )
    return graph, reads


def control(g):
    x, kind = g.take(range(1, 5)), g.pick("If", "If", "Loop", "Loop", "Scan")

    def like(state):
        last = g.pool[-1]
        if last.dtype != state.dtype or g.dims(last) != g.dims(state):
            total = g.op("ReduceSum", g.op("Cast", last, to=code(state.dtype)), keepdims=0, keep=False)
            last = g.op("Mul", total, g.const(1 / max(1, last.runs[0][0].size), state.dtype), keep=False)
        return g.op("Tanh", g.op("Add", last, state)) if g.chance(0.7) else g.op("Sub", state, g.op("Sigmoid", last))

    def parameter(like):
        return Tensor(g.name("p"), like.runs)

    if kind == "If":
        same = g.chance(0.7)
        branches = [
            body(g, [], lambda: [like(x) if same else g.op("Flatten", g.op("Cast", g.pool[-1], to=1), axis=0)])
            for _ in "ab"
        ]
        test = g.const(g.chance(0.5)) if g.chance(0.15) else g.input([], BOOL)
        if g.chance(0.3):
            size = g.op("Gather", g.op("Shape", x, keep=False), g.const(g.axis(x), I64), keep=False)
            test = g.op("Greater", size, g.const(g.between(1, 8), I64), keep=False)
        return g.op(
            "If", test, then_branch=branches[0][0], else_branch=branches[1][0], captures=branches[0][1] + branches[1][1]
        )
    if kind == "Loop":
        count, going, first, second = parameter(g.const(0, I64)), parameter(g.const(True)), parameter(x), parameter(x)
        form, stacks = g.pick("plain", "swap", "grow"), g.chance(0.5)

        def finish():
            new = like(first)
            other = (
                g.op("Concat", second, new, axis=0)
                if form == "grow"
                else g.op("Identity", first)
                if form == "swap"
                else g.op("Add", second, new)
            )
            return [
                g.op("Identity", going),
                new,
                other,
                *[g.op(g.pick("Neg", "Identity"), g.pick(new, first))] * stacks,
            ]

        graph, reads = body(g, [count, going, first, parameter(x) and second], finish)
        trips = (
            g.const(g.between(stacks, 4), I64)
            if g.chance(0.5)
            else g.fed(lambda run: np.array(g.between(stacks, 4), I64))
        )
        return g.op(
            "Loop", trips, g.const(True), x, g.partner(x, same=True), body=graph, captures=reads, outputs=2 + stacks
        )
    axis = g.between(0, x.rank - 1)
    start = g.op("ReduceMax", x, g.ints(axis), keepdims=0)
    state, item = parameter(start), parameter(start)

    def finish():
        new = like(g.op("Add", state, item, keep=False))
        return [new, g.op("Mul", new, item)]

    graph, reads = body(g, [state, item], finish)
    ways = {
        "scan_input_directions": [g.between(0, 1)],
        "scan_output_directions": [g.between(0, 1)],
        "scan_output_axes": [g.between(0, x.rank - 1)],
    }
    g.op("Scan", start, x, body=graph, num_scan_inputs=1, scan_input_axes=[axis], captures=reads, outputs=2, **ways)
    return None

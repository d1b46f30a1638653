"""Scan."""

from collections.abc import Callable, Sequence
from functools import partial

from fusile.builder.scans import close_scan, step_shapes
from fusile.builder.subgraph import Subgraph, check_unrolled
from fusile.builder.value import Value, concat, from_sizes
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph
from fusile.frontends.onnx.operators.loops import stack_rows
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size
from fusile.ir.guards import Guard


def _closed_scan(
    site: Site,
    step: Callable[[Subgraph[Site]], Sequence[Value]],
    states: Sequence[Value],
    scanned: Sequence[Value],
    graph: Graph,
    label: str = "",
) -> list[Value]:
    """The last states, and the stacked rows. `step` maps a body's inputs to the next states and one row of each."""
    body = site.subgraph(step_shapes(states, scanned), graph, "body")
    return close_scan(site, body, step(body), states, scanned, label)


def _unrolled_scan(site: Site, body: Graph, states: Sequence[Value], scanned: Sequence[Value]) -> list[Value]:
    length = _fixed(site, scanned[0].dims[0])
    check_unrolled(length)
    for x in scanned:
        site.assume(Guard(length, "==", x.dims[0], "it cannot scan {} and {} rows together"))
    steps = []
    for index in range(length):
        results = site.inline(body, [*states, *(_row(x, index) for x in scanned)], f"step{index}")
        states = results[: len(states)]
        steps.append(results[len(states) :])
    declared = body.outputs[len(states) :]
    return [*states, *(stack_rows([step[at] for step in steps], shape) for at, (_, shape) in enumerate(declared))]


def _fixed(site: Site, size: Size) -> int:
    return int(site.constant(from_sizes(size)))


def _row(x: Value, index: int) -> Value:
    return x.slice(0, index, index + 1).squeeze(0)


def _split(operands: Sequence[Value], scanned: int, body: Graph) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 1 <= scanned <= len(operands) or len(body.outputs) < len(operands) - scanned:
        raise FusileError(f"it cannot scan {scanned} of {len(operands)} inputs for {len(body.outputs)} outputs")
    return operands[:-scanned], operands[-scanned:]


def _oriented(values: Sequence[Value], axes: Ints, directions: Ints) -> list[tuple[Value, int, int]]:
    zeros = (0,) * len(values)
    return list(zip(values, axes or zeros, directions or zeros, strict=True))


def _turned(x: Value, backward: int) -> Value:
    return x.reverse(0) if backward else x


@imports("Scan", since=9)
def scan(
    site: Site,
    *operands: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    states, inputs = _split(operands, num_scan_inputs, body)
    scanned = [
        _turned(x.move_axis(axis, 0), backward)
        for x, axis, backward in _oriented(inputs, scan_input_axes, scan_input_directions)
    ]
    closed = partial(_closed_scan, site, lambda step: step.site.inline(body, step.inputs), states, scanned, body)
    results = site.closed(closed) or _unrolled_scan(site, body, states, scanned)
    stacks = _oriented(results[len(states) :], scan_output_axes, scan_output_directions)
    return [*results[: len(states)], *(_turned(y, backward).move_axis(0, axis) for y, axis, backward in stacks)]


@imports("Scan", since=8)
def scan_batch(
    site: Site, lengths: Value | None = None, *operands: Value, body: Graph, num_scan_inputs: int, directions: Ints = ()
) -> list[Value]:
    """In opset 8, axis 0 of all operands is a batch. Each of its members is scanned up to its own length."""
    _split(operands, num_scan_inputs, body)

    def member(each: Subgraph[Site]) -> list[Value]:
        states, inputs = _split(each.inputs[: len(operands)], num_scan_inputs, body)
        longest = inputs[0].dims[0]
        [length] = [longest] if lengths is None else each.site.sizes(each.inputs[-1])
        scanned = (x.slice(0, 0, length) for x in inputs)
        results = scan(
            each.site, *states, *scanned, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        padded = (concat([y, y.like(0).broadcast(longest - length, *y.dims[1:])], 0) for y in results[len(states) :])
        return results if lengths is None else [*results[: len(states)], *padded]

    return _closed_scan(site, member, [], [*operands, *filter(None, [lengths])], body)

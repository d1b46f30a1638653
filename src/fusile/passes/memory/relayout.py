"""Trying out a change of layout before making it."""

import heapq
from collections.abc import Mapping, Sequence

from fusile.ir.module import Instruction
from fusile.ir.shape import Shape


def tolerates(
    changed: Mapping[Instruction, Sequence[Shape]], place: Mapping[Instruction, int], settled: bool = False
) -> bool:
    """Whether the given instructions, and all that follow from them, accept operands in these layouts.

    Once buffers are `settled`, no kernel's result may change its layout either.
    """
    shapes: dict[Instruction, Shape] = {}
    pending = sorted((place[at], at) for at in changed)
    queued = set(changed)
    while pending:
        _, at = heapq.heappop(pending)
        given = changed.get(at, at.input_shapes)
        inputs = [shapes.get(operand, shape) for operand, shape in zip(at.inputs, given, strict=True)]
        if not at.op.accepts(*inputs):
            return False
        if (shape := at.op.infer(*inputs)) != at.shape:
            if settled and not at.viewed and not shape.same_layout(at.shape):
                return False
            shapes[at] = shape
            for reader in at.readers.keys() - queued:
                queued.add(reader)
                heapq.heappush(pending, (place[reader], reader))
    return True

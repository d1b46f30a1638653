"""Following an axis back through the instructions that treat each place on it by itself."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusile.ir.dims import Size, product
from fusile.ir.module import Instruction
from fusile.ops.indexing import Gather
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Fill, Pointwise
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.ops.reduce import Reduce
from fusile.ops.views import Broadcast, Reshape, Slice, Transpose


class Step(NamedTuple):
    at: Instruction
    axis: int
    axes: Sequence[int | None]  # the same one in each operand, or None if all places read all of that operand

    @property
    def carriers(self) -> list[tuple[Instruction, int]]:
        """The operands that have the axis."""
        return [(x, axis) for x, axis in zip(self.at.inputs, self.axes, strict=True) if axis is not None]


def _operand_axes(at: Instruction, axis: int) -> list[int | None] | None:
    from_end, others = axis - at.shape.rank, [None] * (len(at.inputs) - 1)
    match at.op:
        case Pointwise() | Broadcast() if not isinstance(at.op, Fill):
            return [own if (own := x.shape.rank + from_end) >= 0 and x.dims[own] != 1 else None for x in at.inputs]
        case Reduce(axes) | Slice(axes) if axis not in axes:
            return [axis]
        case Transpose(order):
            return [order[axis]]
        case Reshape(dims):
            old, before = at.inputs[0].dims, product(dims[:axis])
            found = [own for own, size in enumerate(old) if size == dims[axis] and product(old[:own]) == before]
            return [found[0]] if found else None
        case Gather(along) if along != axis and at.inputs[1].shape.rank == 1:
            return [axis, None]
        case MatMul() if from_end == -2 and type(at.op) in (MatMul, DequantizingMatMul):
            return [at.inputs[0].shape.rank - 2, *others]
    return None


def steps_before(last: Instruction, axis: int, allowed: Callable[[Step], bool]) -> Iterator[Step]:
    """From `last` backward, as far as nothing else reads the values. Each comes after all of its readers."""
    uses: dict[Instruction, dict[Instruction, set[int | None]]] = defaultdict(lambda: defaultdict(set))
    ready = [(last, axis)] if len(last.readers) == 1 else []
    while ready:
        at, axis = ready.pop()
        if not (axes := _operand_axes(at, axis)) or not (step := Step(at, axis, axes)).carriers or not allowed(step):
            continue
        yield step
        for x, own in zip(at.inputs, axes, strict=True):
            uses[x][at].add(own)
        for x, own in dict.fromkeys(step.carriers):
            if len(uses[x]) == len(x.readers) and all(use == {own} for use in uses[x].values()):
                ready.append((x, own))


def moved_before(steps: Sequence[Step], change: Callable[[Instruction, int], Instruction], length: Size) -> Instruction:
    """The last value of the steps, with a `change` of the axis to this `length` made to what they read instead."""
    made: dict[tuple[Instruction, int], Instruction] = {}
    for step in reversed(steps):
        made |= {key: change(*key) for key in step.carriers if key not in made}
        at, axis, axes = step
        op = type(at.op)(at.shape.resized(axis, length).dims) if isinstance(at.op, Reshape | Broadcast) else at.op
        operands = (x if own is None else made[x, own] for x, own in zip(at.inputs, axes, strict=True))
        made[at, axis] = at.reading(*operands, op=op)
    return made[steps[0].at, steps[0].axis]

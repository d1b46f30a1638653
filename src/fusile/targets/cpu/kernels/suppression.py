"""The kernel for non-maximum suppression."""

from collections.abc import Sequence

from fusile.ir.dtypes import working_type
from fusile.ops.selection import SuppressBoxes
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.ordering import Entry, RadixSort, sort_key
from fusile.targets.cpu.kernels.registry import kernel

Box = Sequence[Value]  # the lower corner, the upper one, and the area


def _overlap(a: Box, b: Box) -> Value:
    """Intersection over union. Each product is rounded, or equal boxes could overlap by more than 1."""
    height, width = ((a[2 + axis].at_most(b[2 + axis]) - a[axis].at_least(b[axis])).at_least(0) for axis in (0, 1))
    shared = (height * width).rounded()
    return shared / (a[4] + b[4] - shared)


def _box(corners: Tensor) -> Box:
    top, left, bottom, right = (corners[corner, axis] for corner in (0, 1) for axis in (0, 1))
    return top, left, bottom, right, ((bottom - top) * (right - left)).rounded()


@kernel(SuppressBoxes)
def suppress_boxes(
    k: Kernel, op: SuppressBoxes, result: Tensor, corners: Tensor, scores: Tensor, eligible: Tensor, threshold: Tensor
) -> None:
    """Boxes are taken by score, and each is held against those that were chosen, a vector of them at a time."""
    *rows, length = scores.dims
    lanes = k.isa.lanes(corners.dtype)
    chosen = k.roomy_scratch(working_type(corners.dtype), lanes, 5, op.limit)

    def is_covered(box: Box, count: Value) -> Value:
        at = k.var(0)
        with k.forever() as leave_if:
            leave_if(at.value >= count)
            others = [chosen[part, Lanes(at.value, lanes)] for part in range(len(box))]
            leave_if(((_overlap(others, box) > threshold[()]) & k.first_lanes(count - at.value, lanes)).any())
            at.value += lanes
        return at.value < count

    with k.parallel(rows, length) as row:
        sort = RadixSort(k, scores.dtype, length)
        for at in k.vector_loop(length, k.lanes_for(length, scores.dtype)):
            with k.indices_where(eligible[*row, at], at) as place:
                score = scores[*row, place]
                key = sort_key(-score) if score.dtype.kind == "f" else ~sort_key(score)  # a NaN comes last
                sort.add(Entry(key, place))
        candidates, taken, count = sort.sorted_places(), k.var(0), k.var(0)
        with k.forever() as leave_if:
            leave_if((taken.value >= sort.count.value) | (count.value >= op.limit))
            box = _box(corners.at(row[0], place := candidates[[taken.value]]))
            with k.when(~is_covered(box, count.value)):
                for part, number in enumerate(box):
                    chosen[part, count.value] = number
                result[*row, count.value] = place
                count.value += 1
            taken.value += 1
        with k.loop(op.limit, start=count.value) as slot:
            result[*row, slot] = k.index(-1)

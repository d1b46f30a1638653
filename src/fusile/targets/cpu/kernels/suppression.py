"""The kernel for non-maximum suppression."""

from fusile.ir.dtypes import INT64
from fusile.ops.selection import SuppressBoxes
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel


def _area(box: Tensor) -> Value:
    return (box[1, 0] - box[0, 0]) * (box[1, 1] - box[0, 1])


def _overlap(a: Tensor, b: Tensor) -> Value:
    """Intersection over union."""
    height, width = ((a[1, axis].at_most(b[1, axis]) - a[0, axis].at_least(b[0, axis])).at_least(0) for axis in (0, 1))
    shared = height * width
    return shared / (_area(a) + _area(b) - shared)


@kernel(SuppressBoxes)
def suppress_boxes(
    k: Kernel, op: SuppressBoxes, result: Tensor, corners: Tensor, scores: Tensor, eligible: Tensor, threshold: Tensor
) -> None:
    """Nothing is sorted: the pass that drops the boxes under a chosen one also finds the best of those that stay."""
    *rows, length = scores.dims
    waiting = k.scratch(INT64, length)
    with k.parallel(rows, length) as row:
        boxes, count, best = corners.at(row[0]), k.var(0), k.var(-1)

        def keep(box: Value) -> None:
            score, record = scores[*row, box], scores[*row, best.value.at_least(0)]
            wins = count.value.equals(0) | (score > record) | (record.is_nan() & ~score.is_nan())
            waiting[[count.value]] = box
            best.value, count.value = wins.select(box, best.value), count.value + 1

        with k.loop(length) as box, k.when(eligible[*row, box]):
            keep(box)
        with k.loop(op.limit) as slot:
            result[*row, slot] = chosen = best.value
            left = count.value
            best.value, count.value = k.index(-1), k.index(0)
            with k.loop(left) as place:
                box = waiting[[place]]
                covered = _overlap(boxes.at(chosen), boxes.at(box)) > threshold[()]
                with k.when(~(covered | box.equals(chosen))):
                    keep(box)

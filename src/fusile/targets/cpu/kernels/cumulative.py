"""The kernel for running totals."""

import math
import operator
from collections.abc import Callable, Sequence

from fusile.ir.dtypes import working_type
from fusile.ir.shape import Shape
from fusile.ops.cumulative import Cumulative, CumulativeLogSumExp, CumulativeProduct, CumulativeSum
from fusile.targets.cpu.codegen import mathlib
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Index, Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = a.equals(b).select(0, abs(a - b))  # two infinities would leave NaN
    return a.at_least(b) + mathlib.log1p(mathlib.exp(-gap))


# The total before the first element, and the step that takes in one more.
_RECURRENCES: dict[type[Cumulative], tuple[float, Callable[[Value, Value], Value]]] = {
    CumulativeSum: (0, operator.add),
    CumulativeProduct: (1, operator.mul),
    CumulativeLogSumExp: (-math.inf, _log_add_exp),
}


@kernel(*_RECURRENCES)
def cumulative(k: Kernel, op: Cumulative, result: Tensor, x: Tensor) -> None:
    """Each step waits for the one before, so vectors can only run across rows."""
    (start, step), wide = _RECURRENCES[type(op)], op.total_type(x.dtype)
    others = [axis for axis in x.shape.order if axis != op.axis]
    is_innermost = all(x.dims[axis] == 1 for axis in x.shape.order[x.shape.order.index(op.axis) + 1 :])
    result, x = (tensor.permuted([*others, op.axis]) for tensor in (result, x))
    *rows, length = x.dims

    def accumulate(row: Sequence[Index]) -> None:
        lanes = max((at.count for at in row if isinstance(at, Lanes)), default=1)
        total = k.var(k.constant(start, wide).splat(lanes))
        with k.loop(length) as at:
            total.value = step(total.value, x[*row, at].convert(wide))
            result[*row, at] = total.value.convert(working_type(x.dtype))

    if is_innermost:
        with k.parallel(rows, length) as row:
            accumulate(row)
    else:
        for rows_in_lanes in k.elements(result.viewed(Shape(x.dtype, rows)), wide, cost=length):
            accumulate(rows_in_lanes)

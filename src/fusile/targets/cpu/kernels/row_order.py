"""The kernel that sorts a matrix's rows. Most differ early, so it compares them where a radix sort would read all."""

from fusile.ir.dtypes import BOOL, INT64
from fusile.ops.selection import OrderRows
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.ordering import sort_key
from fusile.targets.cpu.kernels.registry import kernel


@kernel(OrderRows)
def order_rows(k: Kernel, op: OrderRows, result: Tensor, x: Tensor) -> None:
    """A merge sort, whose runs double in length as they pass from one side of the scratch memory to the other."""
    length = x.dims[0]
    sides, side, run = k.scratch(INT64, 2, length), k.var(0), k.var(1)
    with k.loop(length) as row:
        sides[0, row] = row
    with k.forever() as leave_if:
        leave_if(run.value >= length)
        with k.loop(length, step=2 * run.value) as start:
            middle, end = ((start + runs * run.value).at_most(length) for runs in (1, 2))
            _merge(k, x, sides.at(side.value), sides.at(side.value ^ 1), start, middle, end)
        side.value, run.value = side.value ^ 1, 2 * run.value
    with k.loop(length) as row:
        result[[row]] = sides[side.value, row]


def _merge(k: Kernel, x: Tensor, source: Tensor, target: Tensor, start: Value, middle: Value, end: Value) -> None:
    left, right = k.var(start), k.var(middle)
    with k.loop(end, start=start) as slot:
        takes_right = k.var(left.value >= middle)
        with k.when((left.value < middle) & (right.value < end)):
            takes_right.value = _precedes(k, x.at(source[[right.value]]), x.at(source[[left.value]]))
        target[[slot]] = source[[takes_right.value.select(right.value, left.value)]]
        right.value += takes_right.value.convert(INT64)
        left.value += 1 - takes_right.value.convert(INT64)


def _precedes(k: Kernel, a: Tensor, b: Tensor) -> Value:
    column, verdict = k.var(0), k.var(k.constant(False, BOOL))
    with k.forever() as leave_if:
        leave_if(column.value >= a.dims[0])
        ours, theirs = sort_key(a[[column.value]]), sort_key(b[[column.value]])
        verdict.value = ours < theirs
        leave_if(~ours.equals(theirs))
        column.value += 1
    return verdict.value

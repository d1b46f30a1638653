"""The kernel that couples the chances of pairs of classes."""

from fusile.ir.dtypes import BOOL, FLOAT64
from fusile.ops.coupling import MOST_SWEEPS, TOLERANCE, Couple
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel

_USUAL_SWEEPS = 4


@kernel(Couple)
def couple(k: Kernel, op: Couple, result: Tensor, matrices: Tensor) -> None:
    """`slopes` is the matrix times the chances, and follows each change of them."""
    rows, classes = result.dims
    chances, slopes, zero = k.scratch(FLOAT64, classes), k.scratch(FLOAT64, classes), k.constant(0, FLOAT64)
    share = 1 / k.index(classes).convert(FLOAT64)

    def level() -> Value:
        total = k.var(zero)
        with k.loop(classes) as at:
            total.value += chances[[at]] * slopes[[at]]
        return total.value

    with k.parallel([rows], _USUAL_SWEEPS * classes * classes) as (row,):
        with k.loop(classes) as at:
            chances[[at]], slopes[[at]] = share, zero
            with k.loop(classes) as other:
                slopes[[at]] += matrices[row, at, other].convert(FLOAT64) * share
        sweeps = k.var(0)
        with k.forever() as leave_if:
            reached, unsettled = level(), k.var(k.constant(False, BOOL))
            with k.loop(classes) as at:
                unsettled.value |= abs(reached - slopes[[at]]) >= share * TOLERANCE
            leave_if(~unsettled.value | sweeps.value.equals(MOST_SWEEPS))
            sweeps.value += 1
            with k.loop(classes) as at:
                change = (level() - slopes[[at]]) / matrices[row, at, at].convert(FLOAT64)
                chances[[at]] += change
                scale = 1 / (1 + change)
                with k.loop(classes) as other:
                    slopes[[other]] = (slopes[[other]] + change * matrices[row, other, at].convert(FLOAT64)) * scale
                    chances[[other]] *= scale
        with k.loop(classes) as at:
            result[row, at] = chances[[at]].convert(result.dtype)

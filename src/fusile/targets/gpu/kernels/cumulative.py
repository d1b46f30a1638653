"""The kernel for running sums."""

from collections.abc import Sequence

from fusile.ir.dtypes import working_type
from fusile.ir.lazy import cached_property
from fusile.ops.cumulative import CumulativeSum
from fusile.ops.pointwise import Add
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor, Walk, walks
from fusile.targets.gpu.codegen.value import Value, constant
from fusile.targets.gpu.kernels.chains import along_rows
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.kernels.shares import Share
from fusile.targets.gpu.kernels.totals import Total
from fusile.targets.gpu.planning.plans import Plan, row_plans


@kernel(CumulativeSum)
class RunningSum(Writer):
    """If programs share a row, a first phase sums each share, and so tells the later ones where to start."""

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        others = (axis for axis in self.result.order if axis != self.op.axis)
        return walks(self.result.dims, others), walks(self.result.dims, [self.op.axis])

    def plans(self, rows: int, columns: int) -> Sequence[Plan]:
        return row_plans(rows, columns, self.result.strides[self.op.axis] == 1, self.arch)[:1]

    def write(self, k: Kernel, plan: Plan, result: Tensor, x: Tensor) -> None:
        def run_through(share: Share, start: Value, stores: bool) -> Value:
            before = Total(k, Add(), start, long=plan.looped)
            for columns in share.pieces():
                terms = k.let(x.at(share.rows).summed_along(columns).load().spread(plan.rows, plan.columns))
                if stores:
                    result.at(share.rows, columns).store(before.value + along_rows("cumsum", terms))
                before.take(k.let(along_rows("sum", terms, keep_dims=True)))
            return before.value

        share, start = Share(k, plan, *self.paths), constant(0, working_type(x.shape.dtype)).spread(plan.rows, 1)
        if plan.splits > 1:
            share.leave(0, run_through(share, start, stores=False))
            share = Share(k, plan, *self.paths)
            earlier = (k.lanes(plan.splits, 1) < share.number).select(share.left(0, start.dtype), 0)
            start = along_rows("sum", earlier, keep_dims=True)
        run_through(share, start, stores=True)

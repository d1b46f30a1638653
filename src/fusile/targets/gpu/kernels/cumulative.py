"""The kernel for running sums."""

from collections.abc import Sequence

from fusile.ir.dtypes import working_type
from fusile.ir.lazy import cached_property
from fusile.ops.cumulative import CumulativeSum
from fusile.ops.pointwise import Add
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor, Walk, block, extent, tiles, walks
from fusile.targets.gpu.codegen.value import constant
from fusile.targets.gpu.kernels.chains import along_rows
from fusile.targets.gpu.kernels.registry import Sizer, Writer, kernel
from fusile.targets.gpu.kernels.totals import Total
from fusile.targets.gpu.planning.plans import Plan, row_plans


@kernel(CumulativeSum)
class RunningSum(Writer):
    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        others = (axis for axis in self.result.order if axis != self.op.axis)
        return walks(self.result.dims, others), walks(self.result.dims, [self.op.axis])

    def plans(self, size: Sizer) -> Sequence[Plan]:
        rows, columns = (size(extent(path)) for path in self.paths)
        return row_plans(rows, columns, self.result.strides[self.op.axis] == 1, self.arch)[:1]

    def write(self, k: Kernel, plan: Plan, result: Tensor, x: Tensor) -> None:
        [row] = k.programs(tiles(self.paths[0], plan.rows))
        rows = block(k, self.paths[0], row, plan.rows, 0)
        before = Total(k, Add(), constant(0, working_type(x.shape.dtype)).spread(plan.rows, 1), long=plan.looped)
        with k.loop(0, k.index(tiles(self.paths[1], plan.columns))) as piece:
            columns = block(k, self.paths[1], piece, plan.columns, 1)
            terms = k.let(x.at(rows, columns).load().spread(plan.rows, plan.columns))
            result.at(rows, columns).store(before.value + along_rows("cumsum", terms))
            before.take(k.let(along_rows("sum", terms, keep_dims=True)))

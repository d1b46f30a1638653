"""The kernel for any chain of pointwise operators and reductions."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial

from fusile.ir.dtypes import BOOL, INT32, is_float, working_type
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction
from fusile.ops.fused import Fused
from fusile.ops.pointwise import Add, Binary, Max, Mul
from fusile.ops.reduce import Reduce, neutral_element
from fusile.targets.common.rows import Rows
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, tiles, walks
from fusile.targets.gpu.codegen.value import TYPES, Value, constant
from fusile.targets.gpu.kernels.pointwise import emit_chain, may_be_quick
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.kernels.shares import Share
from fusile.targets.gpu.kernels.totals import Total
from fusile.targets.gpu.planning.plans import Plan, element_plans, row_plans

_TRANSPOSED_WIDTH = 32


def own_block(k: Kernel, plan: Plan, rows: Sequence[Walk], columns: Sequence[Walk]) -> tuple[Span, Span]:
    """Launches a program for each block."""
    row, column = k.programs(tiles(rows, plan.rows), tiles(columns, plan.columns))
    return block(k, rows, row, plan.rows, 0), block(k, columns, column, plan.columns, 1)


def along_rows(function: str, x: Value, **options: object) -> Value:
    """One of Triton's reductions or scans. They widen small integers, which this undoes."""
    return Value(f"{x.call(f'tl.{function}', axis=1, **options)}.to({TYPES[x.dtype]})", x.dtype)


def reduce_rows(k: Kernel, combine: Binary, x: Value, width: int) -> Value:
    """One value for each row of a block, in a block of one column."""
    if x.dtype == BOOL:
        return reduce_rows(k, combine, x.to(INT32), width).to(BOOL)

    by = partial(along_rows, keep_dims=True)
    if isinstance(combine, Mul):  # Triton has a running product, but no whole one
        return by("sum", k.lanes(width, 1).equals(width - 1).select(along_rows("cumprod", x), 0))
    if isinstance(combine, Add):
        return by("sum", x)
    extreme = by("max" if isinstance(combine, Max) else "min", x)
    return by("max", x.is_nan().to(INT32)).equals(0).select(extreme, float("nan")) if is_float(x.dtype) else extreme


@kernel(Fused)
class Chains(Writer):
    """A row that fits in a block is read once. In a longer one, each reduction is a loop that computes anew.

    If programs share a row, each reduction is a phase of its own, and so is storing the results.
    """

    op: Fused

    @property
    def reductions(self) -> list[Instruction]:
        return self.op.reductions

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.op, self.result, self.operands)

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        """The axes of the rows and of the columns. Without reductions, only a transposing copy needs rows."""
        dims, order, columns = self.rows.dims, self.rows.order, self.rows.inner
        if not self.reductions:
            columns = [axis for axis in self.result.order if dims[axis] != 1]
            columns = columns if columns[-1:] == order[-1:] else columns[-1:]
        return walks(dims, (axis for axis in order if axis not in columns)), walks(dims, columns)

    def plans(self, rows: int, columns: int) -> Sequence[Plan]:
        if self.reductions:
            return row_plans(rows, columns, self.rows.lie_along_memory, self.arch)
        return element_plans(rows, columns, self.arch, *[_TRANSPOSED_WIDTH] * bool(self.paths[0]))

    def write(self, k: Kernel, plan: Plan, *tensors: Tensor) -> None:
        results, quick = self.op.body.results, may_be_quick(self.op.body)
        sources = dict(zip(self.op.body.parameters.values(), tensors[len(results) :], strict=True))
        known: dict[Instruction, Value] = {}

        def compute(wanted: Sequence[Instruction], rows: Span, columns: Span) -> list[Value]:
            def read(parameter: Instruction) -> Value:
                return sources[parameter].broadcast_to(self.rows.dims).at(rows, columns).load()

            values = ChainMap({}, known) if plan.looped else known
            return [emit_chain(k, at, values, read, quick) for at in wanted]

        def store(rows: Span, columns: Span, *spans: Span) -> None:
            """All are computed before any is stored, since one may lie over an operand of the others."""
            for value, result in zip(compute(results, rows, columns), tensors, strict=False):
                result.at(rows, *spans).store(value)

        if not self.reductions:
            rows, columns = own_block(k, plan, *self.paths)
            store(rows, columns, columns)
            return
        per_row, share = self.rows.is_per_row(results[0]), Share(k, plan, *self.paths)
        for slot, at in enumerate(self.reductions):
            part = _reduce(k, plan, at, share, compute)
            if plan.splits == 1:
                known[at] = k.let(k.rounded(part, at.dtype))
                continue
            share.leave(slot, part)
            share = Share(k, plan, *self.paths, split=not (per_row and at is self.reductions[-1]))
            for earlier, done in enumerate(self.reductions[: slot + 1]):
                whole = reduce_rows(k, _combination(done), share.left(earlier, working_type(done.dtype)), plan.splits)
                known[done] = k.let(k.rounded(whole, done.dtype))
        if per_row:
            store(share.rows, share.first)
        else:
            for columns in share.pieces():
                store(share.rows, columns, columns)


def _combination(at: Instruction) -> Binary:
    assert isinstance(at.op, Reduce)
    return at.op.combine


def _reduce(
    k: Kernel,
    plan: Plan,
    at: Instruction,
    share: Share,
    compute: Callable[[Sequence[Instruction], Span, Span], list[Value]],
) -> Value:
    combine = _combination(at)
    neutral = constant(neutral_element(combine, at.dtype), working_type(at.dtype))
    total = Total(k, combine, neutral.spread(plan.rows, plan.columns), long=True) if plan.looped else None
    for columns in share.pieces():
        [x] = compute(at.inputs, share.rows, columns)
        x = (columns.inside.select(x, neutral) if columns.inside else x).spread(plan.rows, plan.columns)
        if total:
            total.take(x)
    return k.let(reduce_rows(k, combine, total.value if total else x, plan.columns))

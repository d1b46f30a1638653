"""Kernels that pick, count and append elements."""

from collections.abc import Sequence
from itertools import takewhile

from fusile.ir.dims import Size, maximum
from fusile.ir.dtypes import INT64
from fusile.ir.lazy import cached_property
from fusile.ir.shape import Shape
from fusile.ops.cache import Append
from fusile.ops.indexing import Gather, Iota
from fusile.ops.scatter import Pick, point_dims
from fusile.ops.sizes import Sizes
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor, Walk, block, extent, tiles, walks
from fusile.targets.gpu.codegen.value import Value, constant, every
from fusile.targets.gpu.kernels.chains import own_block
from fusile.targets.gpu.kernels.registry import Sizer, Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, element_plans

FAULTS = "faults"
"""For each operand, a flag and the index from it that was out of range."""


@kernel(Gather, Pick)
class Lookup(Writer):
    """The indices' axes take the place of as many of the data's as there are tensors of indices."""

    @cached_property
    def indexed(self) -> range:
        """The result's axes that are the indices'."""
        first = self.op.axis if isinstance(self.op, Gather) else 0
        return range(first, first + len(point_dims(self.operands[1:])))

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        """A row needs one lookup."""
        order = self.result.order
        split = len(order) - len(list(takewhile(lambda axis: axis not in self.indexed, reversed(order))))
        return walks(self.result.dims, order[:split]), walks(self.result.dims, order[split:])

    def plans(self, size: Sizer) -> Sequence[Plan]:
        rows, columns = (size(extent(path)) for path in self.paths)
        return element_plans(rows, columns, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor, data: Tensor, *indices: Tensor) -> None:
        dims, first, end = self.result.dims, self.indexed.start, self.indexed.stop
        # Indices are checked even if the rows are empty.
        row, column = k.programs(tiles(self.paths[0], plan.rows), maximum(tiles(self.paths[1], plan.columns), 1))
        rows, columns = block(k, self.paths[0], row, plan.rows, 0), block(k, self.paths[1], column, plan.columns, 1)
        strides = data.shape.strides
        kept = (*strides[:first], *[0] * len(self.indexed), *strides[first + len(indices) :])
        source = data.viewed(Shape(data.shape.dtype, dims, kept)).at(rows, columns).masked(rows.inside)
        for operand, tensor in enumerate(indices, 1):
            own = tensor.shape.broadcast_to(dims[first:end]).strides
            spread = Shape(tensor.shape.dtype, dims, (*[0] * first, *own, *[0] * (len(dims) - end)))
            index = k.let(tensor.viewed(spread).at(rows).load().to(INT64).spread(plan.rows, 1), "index")
            axis = first + operand - 1
            valid = self._check(k, operand, index, data.shape.dims[axis], rows.inside)
            forward = (index < 0).select(index + k.index(data.shape.dims[axis]), index).to(k.index_type)
            source = source.moved(forward * k.index(strides[axis])).masked(valid)
        result.at(rows, columns).store(source.load_raw())

    def _check(self, k: Kernel, operand: int, index: Value, size: Size, inside: Value | None) -> Value:
        lowest = -size if isinstance(self.op, Gather) or self.op.from_end else 0
        valid = k.let((index >= k.index(lowest)) & (index < k.index(size)), "valid")
        faults = k.scratch_pointer(FAULTS, INT64, 2 * len(self.operands))
        report = Tensor(k, faults, Shape(INT64), index * 0 + 2 * operand, every([~valid, inside]))
        report.store(constant(1, INT64))
        report.moved(1).store(index)
        return valid


@kernel(Iota)
class Counting(Writer):
    def plans(self, size: Sizer) -> Sequence[Plan]:
        return element_plans(1, size(self.result.elements), self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor) -> None:
        rows, columns = own_block(k, plan, [], walks(self.result.dims, [0]))
        result.at(rows, columns).store(k.typed(columns.position))


@kernel(Sizes)
class SizeVector(Writer):
    def plans(self, size: Sizer) -> Sequence[Plan]:
        return [Plan(1, 1, warps=1)]

    def write(self, k: Kernel, plan: Plan, result: Tensor) -> None:
        for at, size in enumerate(self.op.values):
            value = constant(size, INT64) if isinstance(size, int) else k.typed(k.index(size))
            result.moved(k.index(at * result.shape.strides[0])).store(value)


@kernel(Append)
class Appending(Writer):
    """The launcher has checked that there is room."""

    def plans(self, size: Sizer) -> Sequence[Plan]:
        return element_plans(1, size(self.operands[1].elements), self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor, cache: Tensor, part: Tensor) -> None:
        spans = own_block(k, plan, [], walks(part.shape.dims, result.shape.order))
        end = result.moved(k.index(self.op.start * result.shape.strides[self.op.axis]))
        end.at(*spans).store(part.at(*spans).load_raw())

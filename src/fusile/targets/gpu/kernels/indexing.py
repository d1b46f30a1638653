"""Kernels that pick, count and append elements."""

from collections.abc import Sequence
from itertools import takewhile

from fusile.ir.dims import maximum
from fusile.ir.dtypes import INT64
from fusile.ir.lazy import cached_property
from fusile.ir.shape import Shape
from fusile.ops.cache import Append
from fusile.ops.indexing import Gather, Iota
from fusile.ops.scatter import Pick, point_dims
from fusile.ops.sizes import Sizes
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Tensor, Walk, block, tiles, walks
from fusile.targets.gpu.codegen.value import constant
from fusile.targets.gpu.kernels.chains import own_block
from fusile.targets.gpu.kernels.faults import checked_index
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, element_plans


@kernel(Gather, Pick)
class Lookup(Writer):
    """The indices' axes take the place of as many of the data's as there are tensors of indices."""

    checks_indices = True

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

    def plans(self, rows: int, columns: int) -> Sequence[Plan]:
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
            index, axis = tensor.viewed(spread).at(rows).load().spread(plan.rows, 1), first + operand - 1
            from_end = isinstance(self.op, Gather) or self.op.from_end
            place, valid = checked_index(k, operand, index, data.shape.dims[axis], from_end, rows.inside)
            source = source.moved(place * k.index(strides[axis])).masked(valid)
        result.at(rows, columns).store(source.load_raw())


@kernel(Iota)
class Counting(Writer):
    @property
    def paths(self) -> list[list[Walk]]:
        return [walks(self.result.dims, [0])]

    def plans(self, elements: int) -> Sequence[Plan]:
        return element_plans(1, elements, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor) -> None:
        rows, columns = own_block(k, plan, [], *self.paths)
        result.at(rows, columns).store(k.typed(columns.position))


@kernel(Sizes)
class SizeVector(Writer):
    paths = ()

    def plans(self) -> Sequence[Plan]:
        return [Plan(1, 1, warps=1)]

    def write(self, k: Kernel, plan: Plan, result: Tensor) -> None:
        k.programs()
        for at, size in enumerate(self.op.values):
            value = constant(size, INT64) if isinstance(size, int) else k.typed(k.index(size))
            result.moved(k.index(at * result.shape.strides[0])).store(value)


@kernel(Append)
class Appending(Writer):
    """The launcher has checked that there is room."""

    @property
    def paths(self) -> list[list[Walk]]:
        return [walks(self.operands[1].dims, self.result.order)]

    def plans(self, elements: int) -> Sequence[Plan]:
        return element_plans(1, elements, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor, cache: Tensor, part: Tensor) -> None:
        spans = own_block(k, plan, [], *self.paths)
        end = result.moved(k.index(self.op.start * result.shape.strides[self.op.axis]))
        end.at(*spans).store(part.at(*spans).load_raw())

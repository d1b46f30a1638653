"""The kernel that writes at coordinates. Any two updates may meet at one slot of the data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fusile.ir.dims import maximum, product
from fusile.ir.dtypes import is_integer
from fusile.ir.lazy import cached_property
from fusile.ops.scatter import COMBINATIONS, Scatter, point_dims
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, tiles, walks
from fusile.targets.gpu.codegen.value import Index, Value
from fusile.targets.gpu.kernels.chains import own_block
from fusile.targets.gpu.kernels.faults import checked_index
from fusile.targets.gpu.kernels.pointwise import EMITTERS
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.planning.plans import Plan, element_plans

_COPIED = 1024  # elements for each program


class _Points(NamedTuple):
    """A block of updates. Its tensors are masked where an index is bad."""

    rows: Span
    columns: Span
    number: Value  # of each row, in the order in which the updates apply
    target: Tensor  # their elements in the result
    slot: Index  # of each row, among the result's leading axes


@kernel(Scatter)
class Scattering(Writer):
    """Rows are points, and columns are what is moved whole. A first phase copies the data."""

    op: Scatter
    checks_indices = True

    @cached_property
    def paths(self) -> tuple[list[Walk], list[Walk]]:
        updates, depth = self.operands[1], len(point_dims(self.operands[2:]))
        return walks(updates.dims, range(depth)), walks(updates.dims, range(depth, updates.rank))

    def plans(self, points: int, columns: int) -> Sequence[Plan]:
        return element_plans(points, columns, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Tensor, data: Tensor, updates: Tensor, *coordinates: Tensor) -> None:
        spans = own_block(k, Plan(1, _COPIED), [], walks(result.shape.dims, result.shape.order))
        with k.when(result.address.differs(data.address)):  # in place, the data is there already
            result.at(*spans).store(data.at(*spans).load_raw())
        begin, dtype = partial(self._begin, k, plan, result, coordinates), result.shape.dtype
        if not self.op.combine:
            self._replace(k, begin, updates)
        elif dtype.itemsize >= 4 and self.op.combine in (("add", "max", "min") if is_integer(dtype) else ("add",)):
            at = begin(True)
            at.target.exchange(self.op.combine, updates.at(at.rows, at.columns).load())
        else:
            self._combine_lists(k, plan, begin, updates)

    def _begin(self, k: Kernel, plan: Plan, result: Tensor, coordinates: Sequence[Tensor], whole: bool) -> _Points:
        """Begins a phase that moves `whole` rows, or else only looks at the points. They are checked either way."""
        (points, moved), dims = self.paths, result.shape.dims
        height, width = (plan.rows, plan.columns) if whole else (plan.rows * plan.columns, 1)
        row, column = k.programs(tiles(points, height), maximum(tiles(moved, width), 1) if whole else 1)
        rows, columns = block(k, points, row, height, 0), block(k, moved, column, width, 1)
        target, slot = result.masked(rows.inside), k.index(0)
        for axis, tensor in enumerate(coordinates):
            index = tensor.broadcast_to(point_dims(self.operands[2:])).at(rows).load().spread(height, 1)
            place, valid = checked_index(k, axis + 2, index, dims[axis], self.op.from_end, rows.inside)
            target = target.moved(place * k.index(result.shape.strides[axis])).masked(valid)
            slot = slot * k.index(dims[axis]) + place
        if whole:
            target = target.summed_along(columns.along(walks(dims, range(len(coordinates), len(dims)))))
        return _Points(rows, columns, k.typed(rows.position), target, slot)

    def _claims(self, k: Kernel, at: _Points) -> Tensor:
        """For each slot that is updated, the number of a point."""
        slots = product(self.result.dims[: len(self.operands) - 2])
        return Tensor.scratch(k, "parts0", k.index_type, slots).moved(at.slot).masked(at.target.mask)

    def _replace(self, k: Kernel, begin: Callable[[bool], _Points], updates: Tensor) -> None:
        """The last point at a slot wins. Any one claims it first, so that only those after it need an atomic."""
        at = begin(False)
        self._claims(k, at).store(at.number)
        claims = self._claims(k, at := begin(False))
        claims.masked(at.number > claims.load()).exchange("max", at.number)
        at = begin(True)
        at.target.masked(self._claims(k, at).load().equals(at.number)).store(updates.at(at.rows, at.columns).load_raw())

    def _combine_lists(self, k: Kernel, plan: Plan, begin: Callable[[bool], _Points], updates: Tensor) -> None:
        """For want of an atomic, the points at a slot link up, and the one at the head walks their list."""
        at = begin(False)
        self._claims(k, at).store(at.number.like(-1))
        links = Tensor.scratch(k, "parts1", k.index_type, product(point_dims(self.operands[2:])))
        at = begin(False)
        links.moved(at.number).masked(at.target.mask).store(self._claims(k, at).exchange("xchg", at.number))
        at = begin(True)
        assert at.target.mask
        heading = k.let(at.target.mask & self._claims(k, at).load().equals(at.number))
        target, cells = at.target.masked(heading), (plan.rows, plan.columns)
        total = k.variable(target.load().spread(*cells), "total")
        point = k.variable(heading.select(at.number, -1).spread(*cells), "point")
        with k.repeat(point.value.call("tl.max") >= 0):
            going = k.let(point.value >= 0)
            update = updates.at(Span(self.paths[0], point.value, going), at.columns).load()
            combined = EMITTERS[type(COMBINATIONS[self.op.combine])](total.value, update)
            total.value = going.select(k.rounded(combined, self.result.dtype), total.value)
            point.value = going.select(links.moved(point.value).masked(going).load(), -1)
        target.store(total.value)

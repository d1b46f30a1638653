"""Matrix products, and convolutions as products whose left operand is gathered while it is read."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusile.ir.dtypes import FLOAT32, INT32, DType, working_type
from fusile.ir.lazy import cached_property
from fusile.ir.shape import Dims, Shape
from fusile.ops.matmul import MatMul
from fusile.ops.window import Convolution
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, extent, tiles, walks
from fusile.targets.gpu.codegen.value import Index, Value, constant
from fusile.targets.gpu.kernels.epilogue import Epilogue
from fusile.targets.gpu.kernels.registry import Writer, kernel
from fusile.targets.gpu.kernels.windows import Sliding
from fusile.targets.gpu.planning.plans import Plan, dotless_plans, product_plans

_EARLY_CELLS = 64  # for each thread; up to here, there are registers to hold an epilogue's operands during the loop

Blocks = Callable[[Index], tuple[Tensor, Tensor]]  # both operands' blocks at a step along the depth
Terms = Callable[[Index], Iterable[tuple[Value, Value]]]  # the pairs of blocks that a step multiplies


class Paths(NamedTuple):
    """The result's axes by their roles, and the left operand's axes that are summed over."""

    stack: list[Walk]
    rows: list[Walk]
    columns: list[Walk]
    depth: list[Walk]


class Product(Writer):
    @property
    @abstractmethod
    def paths(self) -> Paths: ...

    @abstractmethod
    def blocks(self, k: Kernel, plan: Plan, a: Tensor, b: Tensor, stack: Span, rows: Span, columns: Span) -> Blocks: ...

    def terms(self, k: Kernel, plan: Plan, spans: Sequence[Span], *operands: Tensor) -> Terms:
        """The `spans` are the stack's, the rows' and the columns'."""
        blocks_at = self.blocks(k, plan, operands[0], operands[1], *spans)
        return lambda step: [(left.load_raw(), right.load_raw()) for left, right in [blocks_at(step)]]

    @cached_property
    def sum_type(self) -> DType:
        return working_type(self.op.infer(*self.operands).dtype)

    def plans(self, stack: int, rows: int, columns: int, depth: int) -> Sequence[Plan]:
        if self.sum_type == self.operands[0].dtype != FLOAT32:
            return dotless_plans(rows, columns)
        return product_plans(stack, rows, columns, depth, self.operands[0].dtype, self.tf32, self.arch)

    def write(self, k: Kernel, plan: Plan, result: Epilogue, *operands: Tensor) -> None:
        paths = self.paths
        counts = [tiles(paths.rows, plan.rows), tiles(paths.columns, plan.columns)]
        turn = -1 if plan.rows_first else 1
        matrix, *tile, split = k.programs(extent(paths.stack), *counts[::turn], plan.splits)
        row, column = tile[::turn]
        rows, columns = block(k, paths.rows, row, plan.rows, 0), block(k, paths.columns, column, plan.columns, 1)
        spans = Span(paths.stack, matrix), rows, columns
        terms_at = self.terms(k, plan, spans, *operands)
        finish = result.at(*spans, early=plan.rows * plan.columns <= _EARLY_CELLS * plan.warps * k.arch.warp_size)
        total = k.variable(constant(0, self.sum_type).spread(plan.rows, plan.columns), "total")
        with k.shared_loop(tiles(paths.depth, plan.depth), plan.splits, split) as step:
            terms = list(terms_at(step))
            for left, right in terms:
                deep = plan.depth // len(terms)
                left, right = left.spread(plan.rows, deep), right.spread(deep, plan.columns)
                total.value = k.multiply_add(left, right, total.value)
        if plan.splits == 1:
            finish(total.value)
        else:
            _join_splits(k, plan, total.value, finish)


def _join_splits(k: Kernel, plan: Plan, part: Value, finish: Callable[[Value], None]) -> None:
    """Each program leaves its sums and draws a ticket. The last adds all up in a fixed order, so results repeat."""
    cells, program = plan.rows * plan.columns, Value("tl.program_id(0)", INT32)
    parts = Tensor.scratch(k, "parts0", part.dtype, k.program_count * cells)
    parts = parts.moved(k.lanes(plan.rows, 0) * plan.columns + k.lanes(plan.columns, 1))
    parts.moved(program * cells).store(part)
    tile = k.let(program // plan.splits, "tile")
    tickets = Tensor.scratch(k, "tickets", INT32, k.program_count).moved(tile)
    k.emit("tl.debug_barrier()")  # the one thread that draws the ticket vouches for the stores of all
    with k.when(tickets.exchange("add", constant(1, INT32), "acq_rel").equals(plan.splits - 1)):
        first, *others = (
            parts.moved((tile * plan.splits + at) * cells).load_raw(cached=False) for at in range(plan.splits)
        )
        finish(k.let(sum(others, first)))
        tickets.store(constant(0, INT32))  # for the next kernel


class Stack(NamedTuple):
    """How the matrices of a stacked product pair up. Left matrices that share a right one count as more rows."""

    own: list[Walk]
    right: list[Walk]  # the same matrices, in an operand on the right
    rows: list[Walk]


def stacked(dims: Dims, repeat: int, rights: Sequence[Shape]) -> Stack:
    rank, stack = len(dims), Stack([], [], [])
    for axis, dim in enumerate(dims[:-2]):
        if all(as_right(shape, dims).strides[axis] == 0 for shape in rights):
            stack.rows.append(Walk(axis, dim))
        else:
            sharing = repeat if axis == rank - 3 else 1
            stack.own.append(Walk(axis, dim // sharing, sharing))
            stack.right.append(Walk(axis, dim // sharing))
            stack.rows.append(Walk(axis, sharing))
    stack.rows.append(Walk(rank - 2, dims[-2]))
    return stack


def as_right(shape: Shape, dims: Dims) -> Shape:
    """An operand with as many stacking axes as a result of `dims`."""
    return shape.broadcast_to((1,) * (len(dims) - shape.rank) + shape.dims)


@kernel(MatMul)
class MatrixProduct(Product):
    @cached_property
    def stack(self) -> Stack:
        return stacked(self.result.dims, self.op.repeat, self.operands[1:])

    @cached_property
    def paths(self) -> Paths:
        last = self.result.rank - 1
        return Paths(
            self.stack.own, self.stack.rows, walks(self.result.dims, [last]), [Walk(last, self.operands[0].dims[-1])]
        )

    def blocks(self, k: Kernel, plan: Plan, a: Tensor, b: Tensor, stack: Span, rows: Span, columns: Span) -> Blocks:
        dims, [depth] = self.result.dims, self.paths.depth
        a = a.viewed(as_right(a.shape, dims)).at(stack, rows).settled()
        b = b.viewed(as_right(b.shape, dims)).at(stack.along(self.stack.right), columns).settled()

        def blocks_at(step: Index) -> tuple[Tensor, Tensor]:
            across = block(k, [depth], step, plan.depth, 1)
            down = block(k, [depth._replace(axis=len(dims) - 2)], step, plan.depth, 0)
            return a.summed_along(across), b.summed_along(down)

        return blocks_at


@kernel(Convolution)
class ImplicitProduct(Product):
    """Rows are pixels, columns are filters, and the depth runs through the window and then the channels."""

    @cached_property
    def paths(self) -> Paths:
        dims, weights, groups = self.result.dims, self.operands[1].dims, self.op.groups
        spatial, filters = range(2, len(dims)), dims[1] // groups
        return Paths(
            [Walk(1, groups, filters)], walks(dims, [0, *spatial]), [Walk(1, filters)], walks(weights, [*spatial, 1])
        )

    def blocks(self, k: Kernel, plan: Plan, a: Tensor, b: Tensor, stack: Span, rows: Span, columns: Span) -> Blocks:
        [groups], [filters], (*window, channels) = stack.path, columns.path, self.paths.depth
        image = Sliding(self.op, a.at(stack.along([groups._replace(step=channels.places)])), rows)
        b = b.at(stack.along([groups._replace(axis=0)]), columns.along([filters._replace(axis=0)])).settled()

        def blocks_at(step: Index) -> tuple[Tensor, Tensor]:
            down = block(k, self.paths.depth, step, plan.depth, 0)
            if channels.places % plan.depth == 0:  # the block lies under one tap, which is cheaper to find
                tap, part = k.unflattened(step, [extent(window), channels.places // plan.depth])
                under = image.under(Span(window, tap)).at(block(k, [channels], part, plan.depth, 1))
            else:
                across = block(k, self.paths.depth, step, plan.depth, 1)
                tap, channel = k.unflattened(across.position, [extent(window), channels.places])
                under = image.under(Span(window, tap)).summed_along(Span([channels], channel, across.inside))
            return under, b.summed_along(down)

        return blocks_at

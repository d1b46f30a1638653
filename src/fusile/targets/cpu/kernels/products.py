"""Matrix products and convolutions, both as blocked loops around the register tile."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product, typical
from fusile.ir.dtypes import INT64, UINT8
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.memory import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor, as_value, merge_axes
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.tile import UNROLL, tile_for, tile_routine
from fusile.targets.cpu.packed_ops import Pack, PackedConvolution, PackedMatMul

_PANEL_BYTES = 24 << 10  # of a panel that one pass over the rows keeps in the first-level cache
_BLOCK_TILES = 24
_BLOCK_PANELS = 4
_FMAS_PER_ELEMENT = 16  # that take as long as one element of a simple kernel


@kernel(Pack)
def pack(k: Kernel, op: Pack, result: Tensor, b: Tensor) -> None:
    *stack, panels, depth, width = result.dims
    columns = b.dims[-1]
    with k.parallel([*stack, panels], depth * width) as (*index, panel):
        source, target, lanes = b.at(*index), result.at(*index, panel), Lanes(panel * width, op.width)
        whole = panel * width + width <= columns
        with k.when(whole), k.loop(depth) as p:
            target[p, Lanes(k.index(0), op.width)] = source[p, lanes]
        if columns % width != 0:
            with k.when(~whole), k.loop(depth) as p:
                with k.masked(as_value(k, lanes) < columns):
                    line = source[p, lanes]
                target[p, Lanes(k.index(0), op.width)] = line


@kernel(PackedMatMul)
def matmul(k: Kernel, op: PackedMatMul, result: Epilogue, a: Tensor, panels: Tensor) -> None:
    """Axes along which the right matrix stays the same join the rows."""
    *stack, rows, _ = result.result.dims
    a, panels = a.broadcast_to((*stack, rows, a.dims[-1])), panels.broadcast_to((*stack, *panels.dims[-3:]))
    batch = [axis for axis in range(len(stack)) if panels.shape.strides[axis] != 0]
    order = [*batch, *(axis for axis in range(len(stack) + 2) if axis not in batch)]
    panels = panels.permuted([*batch, -3, -2, -1])
    _Product(k, result.map(lambda x: x.permuted(order)), a.permuted(order), panels).write()


@kernel(PackedConvolution)
def convolution(k: Kernel, op: PackedConvolution, result: Epilogue, x: Tensor, panels: Tensor) -> None:
    """The windows are a strided view of the padded input: a row for each pixel, with no copy."""
    batch, filters, *positions = result.result.dims
    to_next, to_channel, *steps = x.shape.strides
    channels = x.dims[1] // op.groups
    moves = [step * stride for step, stride in zip(steps, op.strides, strict=True)]
    gaps = [step * dilation for step, dilation in zip(steps, op.dilations, strict=True)]
    dims = (op.groups, batch, *positions)
    windows = Shape(x.dtype, (*dims, *op.window, channels), (to_channel * channels, to_next, *moves, *gaps, to_channel))

    def by_group(y: Tensor) -> Tensor:
        image, channel, *pixel = y.shape.strides
        share = filters // op.groups
        return y.viewed(Shape(y.dtype, (*dims, share), (channel * share, image, *pixel, channel)))

    _Product(k, result.map(by_group), x.viewed(windows), panels).write()


@dataclass(frozen=True)
class _Split:
    """A length in blocks that are as equal as they can be."""

    length: Size
    blocks: Size

    @property
    def step(self) -> Size:
        return ceil_divide(self.length, maximum(self.blocks, 1))

    @staticmethod
    def at_most(length: Size, limit: Size) -> "_Split":
        return _Split(length, ceil_divide(length, limit))

    def bounds(self, k: Kernel, block: Value) -> tuple[Value, Value]:
        return block * self.length // self.blocks, (block + 1) * self.length // self.blocks


class _Product:
    """result[*batch, *rows, column] = sum over the depth of a[*batch, *rows, *depth] * b[*batch, *depth, column]

    b comes as panels[*batch, panel, depth, column in the panel]. A task is a block of row tiles by a few panels. It
    takes the depth in pieces, so that a piece of a panel stays in the first-level cache while the rows pass by, and
    the rows stay in the second while the panels do.
    """

    def __init__(self, k: Kernel, result: Epilogue, a: Tensor, panels: Tensor) -> None:
        self.k, self.panels, self.tile = k, panels, tile_for(k.isa, a.dtype)
        self.batch, rank = panels.dims[:-3], len(result.result.dims)
        self.columns = result.result.dims[-1]
        row_axes = range(len(self.batch), rank - 1)
        self.a = a
        self.row_dims, [self.row_strides] = merge_axes([a.shape], row_axes)
        self.rows = product(self.row_dims)
        self.result_rows, strides = merge_axes([x.shape for x in result.tensors], row_axes)
        dims = (*self.batch, *self.result_rows, self.columns)
        self.result = result.over(
            [
                x.viewed(Shape(x.dtype, dims, (*x.shape.strides[: len(self.batch)], *own, x.shape.strides[-1])))
                for x, own in zip(result.tensors, strides, strict=True)
            ]
        )
        self._split_depth(*merge_axes([a.shape], range(rank - 1, len(a.dims))))
        self.row_blocks = _Split.at_most(ceil_divide(self.rows, self.tile.rows), _BLOCK_TILES)
        self.column_blocks = _Split.at_most(panels.dims[-3], _BLOCK_PANELS)

    def _split_depth(self, dims: list[Size], strides: list[list[Size]]) -> None:
        """The tile routine walks one contiguous run, and one more axis of taps. Other axes are loops out here."""
        axes = list(zip(dims, strides[0], strict=True))
        self.run = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
        limit = _PANEL_BYTES // (self.tile.columns * self.a.dtype.itemsize)
        self.pieces = _Split.at_most(ceil_divide(self.run, UNROLL), limit // UNROLL)
        fits = axes and typical(axes[-1][0] * self.run) <= limit and self.pieces.blocks == 1
        self.taps, self.tap_step = axes.pop() if fits else (1, 0)
        self.outer_taps = axes

    def write(self) -> None:
        k, tile = self.k, self.tile
        height, width = self.row_blocks.step * tile.rows, self.column_blocks.step
        self.sums = k.scratch(self.a.dtype, width, height, tile.columns)
        self.offsets = k.scratch(INT64, height)
        depth = self.panels.dims[-2]
        cost = minimum(height, self.rows) * width * tile.columns * (depth // _FMAS_PER_ELEMENT + 1)
        # Neighbouring tasks run on one thread, so they should share the larger operand.
        blocks = [self.row_blocks.blocks, self.column_blocks.blocks]
        by_columns = typical(self.rows) <= typical(self.columns)
        with k.parallel([*self.batch, *(blocks[::-1] if by_columns else blocks)], cost) as (*batch, major, minor):
            row_block, column_block = (minor, major) if by_columns else (major, minor)
            first, last = (at * tile.rows for at in self.row_blocks.bounds(k, row_block))
            rows = last.at_most(self.rows) - first
            panels = self.column_blocks.bounds(k, column_block)
            with k.loop(rows) as row:
                index = zip(k.unravel(first + row, self.row_dims), self.row_strides, strict=True)
                self.offsets[(row,)] = sum((at * stride for at, stride in index), k.index(0))
            self._multiply(self.a.at(*batch).pointer, self.panels.at(*batch), rows, *panels)
            self._finish(batch, first, rows, *panels)

    def _multiply(self, a: Pointer, panels: Tensor, rows: Value, first: Value, last: Value) -> None:
        k, tile = self.k, self.tile
        routine = tile_routine(k.isa, a.dtype, panels.dtype)
        depth, done = panels.dims[-2], k.var(0)
        if not isinstance(depth, int) or not depth:
            with k.when(k.index(depth).equals(0)), k.loop(last - first) as panel, k.loop(rows) as row:
                self.sums[panel, row, Lanes(k.index(0), tile.columns)] = k.constant(0, a.dtype)
        tiles = (rows + (tile.rows - 1)) // tile.rows
        line = tile.columns * panels.dtype.itemsize
        pace = ((tiles + (UNROLL * line - 1)) // tiles).at_most(CACHE_LINE)
        with k.nest([dim for dim, _ in self.outer_taps]) as outer, k.loop(self.pieces.blocks) as piece:
            start, stop = (at * UNROLL for at in self.pieces.bounds(k, piece))
            length = stop.at_most(self.run) - start
            left = a + sum((at * stride for at, (_, stride) in zip(outer, self.outer_taps, strict=True)), start)
            covered = length * self.taps
            with k.loop(last, start=first) as panel:
                right = panels.at(panel, done.value).pointer
                # What comes next: this piece of the next panel, the next piece of the first, or the next task.
                onward, deeper = panel + 1 < last, done.value + covered < depth
                following = onward.select(done.value, deeper.select(done.value + covered, 0))
                ahead = panels.at((onward | ~deeper).select(panel + 1, first), following).pointer.cast(UINT8)
                with k.loop(tiles) as at:
                    row = at * tile.rows
                    k.invoke(
                        routine,
                        (rows - row).at_most(tile.rows),
                        left,
                        self.offsets.at(row).pointer,
                        self.taps,
                        self.tap_step,
                        length,
                        right,
                        self.sums.at(panel - first, row).pointer,
                        done.value,
                        ahead + at * pace * (covered // UNROLL),
                        pace,
                    )
            done.value += covered

    def _finish(self, batch: Sequence[Value], first_row: Value, rows: Value, first: Value, last: Value) -> None:
        k, width = self.k, self.tile.columns
        with k.loop(rows) as row:
            index = k.unravel(first_row + row, self.result_rows)
            result = self.result.map(lambda x: x.at(*batch, *index))
            for columns in k.vector_loop(self.columns, width, first * width, (last * width).at_most(self.columns)):
                with k.masked(None):
                    total = self.sums[columns.start // width - first, row, Lanes(k.index(0), width)]
                result[(columns,)] = total

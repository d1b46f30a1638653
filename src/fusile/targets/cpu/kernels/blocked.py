"""The loops around the register tile, which keep its operands in cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product, typical
from fusile.ir.dtypes import INT64
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.memory import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor, merge_axes
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.panels import copy_panel
from fusile.targets.cpu.kernels.tile import UNROLL, multiply_rows, tile_for
from fusile.targets.cpu.packed_ops import Blocked, DirectMatMul

_FMAS_PER_ELEMENT = 16  # that take as long as one element of a simple kernel


@dataclass(frozen=True)
class Split:
    """A length in blocks that are as equal as they can be."""

    length: Size
    blocks: Size

    @staticmethod
    def at_most(length: Size, limit: Size) -> "Split":
        return Split(length, ceil_divide(length, limit))

    @property
    def longest(self) -> Size:
        return ceil_divide(self.length, maximum(self.blocks, 1))

    def bounds(self, block: Value) -> tuple[Value, Value]:
        return block * self.length // self.blocks, (block + 1) * self.length // self.blocks


class BlockedProduct:
    """result[*batch, *rows, column] = sum over the depth of a[*batch, *rows, *depth] * b[*batch, *depth, column]

    Unless the operator is direct, b comes as [*batch, panel, depth, column in the panel]. A task is a block of rows
    by a few panels. It takes the depth in pieces, so that a piece of a panel stays in the first-level cache while
    the rows pass by, and the rows stay in the second while the panels do.
    """

    def __init__(self, k: Kernel, op: Blocked, result: Epilogue, a: Tensor, b: Tensor, batch_axes: int) -> None:
        self.k, self.op, self.a, self.b, self.tile = k, op, a, b, tile_for(k.isa, a.dtype)
        self.batch, self.depth, self.columns = b.dims[:batch_axes], b.dims[-2], result.result.dims[-1]
        row_axes = range(batch_axes, len(result.result.dims) - 1)
        self.row_dims, [self.row_strides] = merge_axes([a.shape], row_axes)
        self.rows = product(self.row_dims)
        self.result_rows, merged = merge_axes([x.shape for x in result.tensors], row_axes)
        dims = (*self.batch, *self.result_rows, self.columns)
        strides = (
            (*x.shape.strides[:batch_axes], *own, x.shape.strides[-1])
            for x, own in zip(result.tensors, merged, strict=True)
        )
        self.result = result.over(
            [x.viewed(Shape(x.dtype, dims, own)) for x, own in zip(result.tensors, strides, strict=True)]
        )
        self._split_depth(*merge_axes([a.shape], range(row_axes.stop, len(a.dims))))
        self.row_blocks = Split.at_most(ceil_divide(self.rows, self.tile.rows), op.block_rows // self.tile.rows)
        self.column_blocks = Split.at_most(ceil_divide(self.columns, self.tile.columns), op.block_panels)

    def _split_depth(self, dims: list[Size], strides: list[list[Size]]) -> None:
        """The tile routine walks one contiguous run, and one more axis of taps. Other axes are loops out here."""
        axes = list(zip(dims, strides[0], strict=True))
        self.run = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
        self.pieces = Split.at_most(ceil_divide(self.run, UNROLL), self.op.block_depth // UNROLL)
        fits = axes and typical(axes[-1][0] * self.run) <= self.op.block_depth and self.pieces.blocks == 1
        self.taps: tuple[Size, Size] = axes.pop() if fits else (1, 0)
        self.outer_taps = axes

    def write(self) -> None:
        k, tile = self.k, self.tile
        height, width = self.row_blocks.longest * tile.rows, self.column_blocks.longest
        self.sums = k.scratch(self.a.dtype, width, height, tile.columns)
        self.offsets = k.scratch(INT64, height)
        cost = minimum(height, self.rows) * width * tile.columns * (self.depth // _FMAS_PER_ELEMENT + 1)
        down, across = self.row_blocks.blocks, self.column_blocks.blocks
        with k.parallel([*self.batch, down * across], cost) as (*batch, block):
            # Neighbouring tasks run on one thread, so they should share the larger operand.
            by_columns = k.index(self.rows) <= self.columns
            row_block = by_columns.select(block % down, block // across)
            column_block = by_columns.select(block // down, block % across)
            first, last = (at * tile.rows for at in self.row_blocks.bounds(row_block))
            rows, panels = last.at_most(self.rows) - first, self.column_blocks.bounds(column_block)
            with k.loop(rows) as row:
                index = zip(k.unravel(first + row, self.row_dims), self.row_strides, strict=True)
                self.offsets[(row,)] = sum((at * stride for at, stride in index), k.index(0))
            self._multiply(self.a.at(*batch).pointer, self.b.at(*batch), rows, *panels)
            self._finish(batch, first, rows, *panels)

    def _multiply(self, a: Pointer, b: Tensor, rows: Value, first: Value, last: Value) -> None:
        k, done = self.k, self.k.var(0)
        if not isinstance(self.depth, int) or not self.depth:
            with k.when(k.index(self.depth).equals(0)), k.loop(last - first) as panel, k.loop(rows) as row:
                self.sums[panel, row, Lanes(k.index(0), self.tile.columns)] = k.constant(0, a.dtype)
        with k.nest([dim for dim, _ in self.outer_taps]) as outer, k.loop(self.pieces.blocks) as piece:
            start, stop = (at * UNROLL for at in self.pieces.bounds(piece))
            length = stop.at_most(self.run) - start
            left = a + sum((at * stride for at, (_, stride) in zip(outer, self.outer_taps, strict=True)), start)
            covered = length * self.taps[0]
            with k.loop(last, start=first) as panel:
                right, ahead = self._piece(b, panel, done.value, covered, first, last)
                sums = self.sums.at(panel - first)
                multiply_rows(
                    k, left, self.offsets, rows, right, sums, length, taps=self.taps, adding=done.value, ahead=ahead
                )
            done.value += covered

    def _piece(
        self, b: Tensor, panel: Value, start: Value, length: Value, first: Value, last: Value
    ) -> tuple[Pointer, Pointer | None]:
        """A piece of a panel, and the one to prefetch: of the next panel, deeper in the first, or of the next task."""
        if isinstance(self.op, DirectMatMul):
            width = self.tile.columns
            piece = self.k.scratch(b.dtype, self.pieces.longest * UNROLL * self.taps[0], width)
            copy_panel(self.k, piece, b.part(0, start, self.depth), panel * width, length, width, self.op.scale)
            return piece.pointer, None
        onward, deeper = panel + 1 < last, start + length < self.depth
        ahead = b.at(
            (onward | ~deeper).select(panel + 1, first), onward.select(start, deeper.select(start + length, 0))
        )
        return b.at(panel, start).pointer, ahead.pointer

    def _finish(self, batch: Sequence[Value], first_row: Value, rows: Value, first: Value, last: Value) -> None:
        k, width = self.k, self.tile.columns
        with k.loop(rows) as row:
            index = k.unravel(first_row + row, self.result_rows)
            result = self.result.map(lambda x: x.at(*batch, *index))
            for columns in k.vector_loop(self.columns, width, first * width, (last * width).at_most(self.columns)):
                with k.masked(None):
                    total = self.sums[columns.start // width - first, row, Lanes(k.index(0), columns.count)]
                result[(columns,)] = total

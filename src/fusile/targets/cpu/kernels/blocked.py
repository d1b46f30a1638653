"""The loops around the microkernel, which keep its operands in cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm
from typing import Self

from fusile.ir.dims import Size, at_most, ceil_divide, maximum, minimum, product, typical
from fusile.ir.dtypes import BOOL, INT64
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, FMAS_PER_ELEMENT, Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor, merge_axes
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.panels import widest_vector
from fusile.targets.cpu.microkernels.microkernel import UNROLL
from fusile.targets.cpu.microkernels.routines import Piece, call_strip, is_shallow, row_routine, streams_of, sum_tile
from fusile.targets.cpu.ops.packed import Blocked

Pieces = Iterator[tuple[Pointer, Pointer | None]]
"""A piece of a panel, and one to prefetch. If there are several ways to get them, each comes under its condition."""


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


@dataclass(frozen=True)
class Task:
    batch: list[Value]
    a: Pointer
    b: Tensor
    result: Epilogue
    first_row: Value
    rows: Value
    first: Value  # the panels, up to but without `last`
    last: Value
    then: Value  # the first panel of this thread's next task


class BlockedProduct:
    """result[*batch, *rows, column] = sum over the depth of a[*batch, *rows, *depth] * b[*batch, *depth, column]

    b comes as [*batch, panel, line, column in the panel], unless a subclass makes its own `_pieces` of it. A task is a
    block of rows by a few panels. It takes the depth in pieces, so that a piece of a panel and the same piece of the
    rows stay in the core's own caches while they meet.
    """

    def __init__(self, k: Kernel, op: Blocked, result: Epilogue, a: Tensor, b: Tensor, batch_axes: int) -> None:
        self.k, self.op, self.a, self.b, self.tile = k, op, a, b, op.microkernel_on(k.isa, a.dtype)
        self.batch, self.columns = b.dims[:batch_axes], result.result.dims[-1]
        row_axes = range(batch_axes, len(result.result.dims) - 1)
        self.depth = product(a.dims[row_axes.stop :])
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
        at_once = self.pieces.blocks == 1 and not self.outer_taps and typical(self.rows) >= self.tile.rows
        self._plain = self.run == self.depth and self.depth % self.tile.per_word == 0
        self.may_be_one_row = self._plain and not at_most(2, self.rows)
        self.inlines = result.is_cheap and at_once and is_shallow(self.tile, self.depth)
        self.edge = self.tile.edge(self.columns)

    def _split_depth(self, dims: list[Size], strides: list[list[Size]]) -> None:
        """The microkernel walks one contiguous run, and one more axis of taps. Other axes are loops out here."""
        axes = list(zip(dims, strides[0], strict=True))
        self.run = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
        self.grain = lcm(UNROLL, self.tile.unroll) * self.tile.per_word  # of which pieces are made
        self.pieces = Split.at_most(ceil_divide(self.run, self.grain), max(self.op.block_depth // self.grain, 1))
        fits = axes and typical(axes[-1][0] * self.run) <= self.op.block_depth and self.pieces.blocks == 1
        self.taps: tuple[Size, Size] = axes.pop() if fits else (1, 0)
        self.outer_taps = axes

    def for_short_blocks(self) -> Self:
        """Prepares for blocks of a few rows, however many rows there are in all."""
        self.may_be_one_row = self._plain
        return self

    @property
    def height(self) -> Size:
        """The most rows in a block."""
        return self.row_blocks.longest * self.tile.rows

    @property
    def cost(self) -> Size:
        """Of a block."""
        cells = minimum(self.height, self.rows) * self.column_blocks.longest * self.tile.columns
        return cells * (self.depth // FMAS_PER_ELEMENT + 1)

    def write(self) -> None:
        k, down, across = self.k, self.row_blocks.blocks, self.column_blocks.blocks
        with k.parallel([*self.batch, down * across], self.cost) as (*batch, block):
            # Neighbouring tasks run on one thread, so they should share the larger operand.
            by_columns = k.index(self.rows) <= self.columns
            row_block = by_columns.select(block % down, block // across)
            column_block = by_columns.select(block // down, block % across)
            panels = self.column_blocks.bounds(column_block)
            then = (by_columns & (row_block + 1 < down)).select(*panels)
            self.write_block(batch, *self.rows_of(row_block), *panels, then)

    def rows_of(self, block: Value) -> tuple[Value, Value]:
        """The first, and how many."""
        first, last = (at * self.tile.rows for at in self.row_blocks.bounds(block))
        return first, last.at_most(self.rows) - first

    def write_block(
        self, batch: list[Value], first_row: Value, rows: Value, first: Value, last: Value, then: Value
    ) -> None:
        """The arguments are as in `Task`."""
        self.offsets = self.k.scratch(INT64, self.height)
        self.k.list_offsets(self.offsets, first_row, rows, self.row_dims, self.row_strides)
        operands = self.a.at(*batch).pointer, self.b.at(*batch), self.result.map(lambda x: x.at(*batch))
        self._compute(Task(batch, *operands, first_row, rows, first, last, then))

    def _compute(self, task: Task) -> None:
        k, tile, rows = self.k, self.tile, task.rows
        self.sums = k.scratch(self.result.anchor.dtype, self.column_blocks.longest, self.height, tile.columns)
        # Whole tiles of a shallow product go through the epilogue straight from their registers.
        inlined = self._alike_rows(task) // tile.rows * tile.rows if self.inlines else k.index(0)
        lone = k.constant(False, BOOL)
        if self.may_be_one_row:
            with k.when(lone := rows.equals(1)):
                self._multiply_row(task)
        with k.when(~lone):
            self._multiply(task, inlined)
        self._finish(task, inlined)

    def _alike_rows(self, task: Task) -> Value:
        """How many of the first rows the tile can take."""
        return task.rows

    def _multiply_row(self, task: Task) -> None:
        k, a = self.k, task.a + self.offsets[(0,)]
        streams, lines = streams_of(tile := self.tile.plain), self.depth // self.tile.per_word
        at_once = min(max(typical(self.column_blocks.longest), 1), streams)
        parts = next(parts for parts in range(streams // at_once, 0, -1) if lines % parts == 0)
        routine = row_routine(tile, task.b.dtype, at_once, parts)
        with k.loop(task.last, start=task.first, step=at_once) as panel:
            sums, count = self.sums.at(panel - task.first).pointer, task.last - panel
            k.invoke(routine, a, lines, count, task.b.at(panel).pointer, sums, self.sums.shape.strides[0])

    def _multiply(self, task: Task, inlined: Value) -> None:
        k, tile, done = self.k, self.tile, self.k.var(0)
        if not isinstance(self.depth, int) or not self.depth:
            with k.when(k.index(self.depth).equals(0)), k.nest([task.last - task.first, task.rows]) as (panel, row):
                self.sums[panel, row, Lanes(k.index(0), tile.columns)] = k.constant(0, tile.sums)
        with k.nest([dim for dim, _ in self.outer_taps]) as outer, k.loop(self.pieces.blocks) as number:
            start, stop = (at * self.grain for at in self.pieces.bounds(number))
            length = stop.at_most(self.run) - start
            left = task.a + sum((at * stride for at, (_, stride) in zip(outer, self.outer_taps, strict=True)), start)
            covered = length * self.taps[0]
            with k.loop(task.last, start=task.first) as panel:
                for right, ahead in self._pieces(task, panel, done.value, covered):
                    self._add_piece(task, Piece(left, right, length, *self.taps, ahead), panel, done.value, inlined)
            done.value += covered

    def _add_piece(self, task: Task, piece: Piece, panel: Value, done: Value, inlined: Value) -> None:
        """For all rows of the task. The sums hold `done` steps of the depth so far."""
        if self.inlines:
            self._inline(task, piece, panel, inlined)
        self._add_to_rows(task, piece, panel, done, inlined)

    def _add_to_rows(self, task: Task, piece: Piece, panel: Value, done: Value, start: Value) -> None:
        k, rows = self.k, task.rows - start
        operands = piece, rows, self.offsets.at(start).pointer, self.sums.at(panel - task.first, start).pointer
        with k.when((rows > 0) & ~(narrow := self._is_edge(panel))):
            call_strip(self.tile, *operands, done)
        if self.edge:
            with k.when((rows > 0) & narrow):
                call_strip(self.tile, *operands, done, self.edge)

    def _is_edge(self, panel: Value) -> Value:
        return panel * self.tile.columns + self.edge * self.tile.lanes >= self.columns

    def _pieces(self, task: Task, panel: Value, start: Value, length: Value) -> Pieces:
        """The one to prefetch is of the next panel, deeper in the first, or of the next task."""
        onward, deeper = panel + 1 < task.last, start + length < self.depth
        following = onward.select(start, deeper.select(start + length, 0))
        ahead = task.b.at(
            onward.select(panel + 1, deeper.select(task.first, task.then)), following // self.tile.per_word
        )
        yield task.b.at(panel, start // self.tile.per_word).pointer, ahead.pointer

    def _scratch_piece(self, spare_lines: int = 0) -> Tensor:
        lines = self.pieces.longest * (self.grain // self.tile.per_word) * self.taps[0] + spare_lines
        return self.k.scratch(self.tile.word, lines, self.tile.columns)

    def _inline(self, task: Task, shared: Piece, panel: Value, rows: Value) -> None:
        k, tile, column = self.k, self.tile, panel * self.tile.columns
        piece = shared.shared_among(tile, rows)
        whole = column + tile.columns <= self.columns
        for width, applies in ((tile.columns, whole), (self.columns % tile.columns, ~whole)):
            if width == 0 or at_most(self.columns + 1, width):
                continue
            starts = range(0, width if isinstance(width, int) else tile.columns, tile.lanes)
            masks = [
                None if at_most(at + tile.lanes, width) else k.first_lanes(k.index(width - at), tile.lanes)
                for at in starts
            ]
            with k.when(applies), k.loop(rows // tile.rows) as number:
                row = number * tile.rows
                self._warm(task, row + tile.rows, tile.rows, column, tile.columns)
                offsets = [self.offsets[(row + step,)] for step in range(tile.rows)]
                if len(self.row_dims) == 1:  # one register then addresses all rows
                    offsets = [offsets[0] + self.row_strides[0] * step for step in range(tile.rows)]
                for step, sums in enumerate(sum_tile(tile, piece(number), offsets, len(starts))):
                    index = k.unravel(task.first_row + row + step, self.result_rows)
                    for start, mask, total in zip(starts, masks, sums, strict=True):
                        with k.masked(mask):
                            columns = Lanes(column + start, tile.lanes)
                            task.result[*index, columns] = self._corrected(task, row + step, columns, total)

    def _corrected(self, task: Task, row: Value, columns: Lanes, total: Value) -> Value:
        """The product, from what the microkernel has summed."""
        return total

    def _warm(self, task: Task, row: Value, rows: int, column: Value, width: int) -> None:
        """Prefetches a patch of the result and of residuals, so that the epilogue does not wait for them."""
        for x in task.result.tensors:
            if len(x.dims) == 2 and x.shape.strides[0] != 0 and x.shape.strides[1] == 1:
                corner = x.at(task.first_row + row, column).pointer
                for step, line in itertools.product(range(rows), range(0, width, CACHE_LINE // x.dtype.itemsize)):
                    (corner + (x.shape.strides[0] * step + line)).prefetch()

    def _finish(self, task: Task, start: Value) -> None:
        k, width = self.k, self.tile.columns
        first, last = task.first * width, (task.last * width).at_most(self.columns)
        with k.loop(task.rows, start=start) as row:
            index = k.unravel(task.first_row + row, self.result_rows)
            for columns in k.vector_loop(self.columns, widest_vector(width), first, last):
                self._warm(task, row + self.tile.rows, 1, columns.start, columns.count)
                panel, column = k.unravel(columns.start, [self.column_blocks.length, width])
                with k.masked(None):
                    total = self.sums[panel - task.first, row, Lanes(column, columns.count)]
                task.result[*index, columns] = self._corrected(task, row, columns, total)

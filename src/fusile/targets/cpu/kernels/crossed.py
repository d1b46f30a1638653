"""The blocked product on `CrossedSums`. A thread first copies its rows, at the size of the balanced weights."""

from collections.abc import Sequence
from dataclasses import replace

from fusile.ir.dims import product
from fusile.ir.dtypes import FLOAT32, INT64
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel, spread_stride
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor, merge_axes
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.balancing import balance_routine
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.kernels.dequantizing_products import DequantizingProduct
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.products import PackedProduct, as_matrices
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.routines import Piece, call_strip
from fusile.targets.cpu.ops.crossed import (
    FACTOR,
    IS_CROSSED,
    NUMBERS,
    OWN_TERM,
    Crossed,
    CrossedConvolution,
    CrossedDequantizingMatMul,
    CrossedMatMul,
)

_LINE = CACHE_LINE // FLOAT32.itemsize
_FEW_ROWS = 16  # are not crossed, since memory sets their pace


@kernel(CrossedMatMul)
def crossed_matmul(k: Kernel, op: CrossedMatMul, result: Epilogue, a: Tensor, *weights: Tensor) -> None:
    _OfFloats(k, op, result, a, weights).write()


@kernel(CrossedConvolution)
def crossed_convolution(k: Kernel, op: CrossedConvolution, result: Epilogue, x: Tensor, *weights: Tensor) -> None:
    _OfFloats(k, op, *as_matrices(op, result, x), weights).write()


@kernel(CrossedDequantizingMatMul)
def crossed_levels(k: Kernel, op: CrossedDequantizingMatMul, result: Epilogue, a: Tensor, *weights: Tensor) -> None:
    _OfLevels(k, op, result, a, weights).write()


class _Crossed(BlockedProduct):
    """Neighbouring tasks share their rows, so that one copy serves all that a thread takes of them."""

    def _as_copied(self, k: Kernel, op: Crossed, result: Epilogue, a: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The left operand, with the strides that its copies will have."""
        self.source, self.has_zeros, (*_, self.lines, self.by_column) = a, op.has_zeros, weights
        self.row_axes = axes = range(len(self.lines.dims) - 1, len(result.result.dims) - 1)
        depth, span = self.lines.dims[-1], op.microkernel_on(k.isa, FLOAT32).chain * _LINE
        self.stride = spread_stride(depth + span, FLOAT32)
        strides = *[0] * axes.start, *Shape(FLOAT32, (*a.dims[axes.start : axes.stop], self.stride)).strides
        return a.viewed(Shape(FLOAT32, (*a.dims[: axes.stop], depth), strides))

    def write(self) -> None:
        k, down, across = self.k, self.row_blocks.blocks, self.column_blocks.blocks
        self.copies, self.by_row = (k.scratch(FLOAT32, self.height, length) for length in (self.stride, len(NUMBERS)))
        self.run_ends = k.scratch(INT64, self.height)  # of rows that are all crossed, or all not
        copied = k.var((k.last_index(self.cost) + across) // across - 1)  # a division that leaves -1 as it is
        with k.parallel([product(self.batch) * down, across], self.cost) as (block, column_block):
            *batch, row_block = k.unravel(block, [*self.batch, down])
            rows, (first, last) = self.rows_of(row_block), self.column_blocks.bounds(column_block)
            with k.when(~block.equals(copied.value)):
                self._copy(batch, *rows)
                copied.value = block
            self.write_block(batch, *rows, first, last, then=last % self.column_blocks.length)

    def _copy(self, batch: list[Value], first_row: Value, rows: Value) -> None:
        k, shapes = self.k, [self.source.shape]
        row_dims, [row_strides] = merge_axes(shapes, self.row_axes)
        dims, [strides] = merge_axes(shapes, range(self.row_axes.stop, len(self.source.dims)))
        run = dims.pop() if strides[-1:] == [1] else 1
        starts, taps = k.scratch(INT64, self.height), k.scratch(INT64, product(dims))
        k.list_offsets(starts, first_row, rows, row_dims, row_strides)
        k.list_offsets(taps, 0, product(dims), dims, strides[: len(dims)])
        source = self.source.at(*batch).pointer, rows, starts.pointer, product(dims), taps.pointer, run
        target = self.copies.pointer, self.stride, self.by_row.pointer
        k.invoke(balance_routine(self.tile, self.has_zeros), *source, self.lines.at(*batch).pointer, *target)
        with k.when(rows <= _FEW_ROWS), k.loop(rows) as row:
            self.by_row[row, IS_CROSSED] = self.by_row[row, OWN_TERM] = k.constant(0, FLOAT32)
        end = k.var(rows)
        with k.loop(rows) as back:
            self.run_ends[(row := rows - 1 - back,)] = end.value
            end.value = (self._is_crossed(row) ^ self._is_crossed((row - 1).at_least(0))).select(row, end.value)

    def _is_crossed(self, row: Value) -> Value:
        return self.by_row[row, IS_CROSSED] > 0

    def _compute(self, task: Task) -> None:
        with self.k.loop(task.last * self.tile.columns, start=task.first * self.tile.columns, step=_LINE) as column:
            for number in (OWN_TERM, FACTOR):
                self.by_column.at(*task.batch, number, column).pointer.prefetch()
        super()._compute(replace(task, a=self.copies.part(0, -task.first_row, 1).pointer))

    def _alike_rows(self, task: Task) -> Value:
        return self._is_crossed(self.k.index(0)).select(self.run_ends[(0,)], 0)

    def _add_to_rows(self, task: Task, piece: Piece, panel: Value, done: Value, start: Value) -> None:
        k, tile, following = self.k, self.tile, self.k.var(start)
        with k.forever() as leave_if:
            leave_if((row := following.value) >= task.rows)
            following.value = end = self.run_ends[(row,)]
            operands = piece, end - row, self.offsets.at(row).pointer, self.sums.at(panel - task.first, row).pointer
            with k.when(crossed := self._is_crossed(row)):
                call_strip(tile, *operands, done)
            with k.when(~crossed):
                call_strip(tile.plain, *operands, done)

    def _corrected(self, task: Task, row: Value, columns: Lanes, total: Value) -> Value:
        by_row, by_column = self.by_row.at(row), self.by_column.at(*task.batch)
        terms = by_column[OWN_TERM, columns].multiply_add(by_row[(IS_CROSSED,)], by_row[(OWN_TERM,)])
        return (total - terms) * (by_row[(FACTOR,)] * by_column[FACTOR, columns])


class _OfFloats(_Crossed, PackedProduct):
    def __init__(self, k: Kernel, op: Crossed, result: Epilogue, a: Tensor, weights: Sequence[Tensor]) -> None:
        super().__init__(k, op, result, self._as_copied(k, op, result, a, weights), weights[0], self.row_axes.start)


class _OfLevels(_Crossed, DequantizingProduct):
    def __init__(
        self, k: Kernel, op: CrossedDequantizingMatMul, result: Epilogue, a: Tensor, weights: Sequence[Tensor]
    ) -> None:
        super().__init__(k, op, result, self._as_copied(k, op, result, a, weights), weights[:-2])

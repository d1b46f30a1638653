"""Matrix products and convolutions, as views that the blocked product can walk."""

from typing import Self

from fusile.ir.dims import Size, at_most, substitute, symbols
from fusile.ir.dtypes import BOOL
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Pieces, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.matrix_unit import MatrixUnitProduct
from fusile.targets.cpu.kernels.panels import clear_rest, copy_panel, widest_vector
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed import (
    Blocked,
    BlockedMatMul,
    DirectMatMul,
    PackedConvolution,
    PackedMatMul,
    channels_first,
)

_WIDENED_ROWS = 96  # from so many in a block on, widening a piece of 16-bit weights once beats doing so for each tile


@kernel(BlockedMatMul)
def matmul(k: Kernel, op: BlockedMatMul, result: Epilogue, a: Tensor, b: Tensor) -> None:
    """Axes along which the right matrix stays the same join the rows."""
    *stack, rows, _ = result.result.dims
    own = b.dims[-3 if isinstance(op, PackedMatMul) else -2 :]
    a = a.broadcast_to((*stack, rows, a.dims[-1]))
    if op.repeat != 1:
        a, result = _split(a, op.repeat), result.map(lambda x: _split(x, op.repeat))
        b = b.broadcast_to((*a.dims[:-3], *own))
        stack = list(a.dims[:-3])
    else:
        b = b.broadcast_to((*stack, *own))
    batch = [axis for axis in range(len(stack)) if b.shape.strides[axis] != 0]
    order = [*batch, *(axis for axis in range(len(a.dims)) if axis not in batch)]
    b = b.permuted([*batch, *range(-len(own), 0)])
    _product_for(op)(k, op, result.map(lambda x: x.permuted(order)), a.permuted(order), b, len(batch)).write()


def _product_for(op: Blocked) -> type[BlockedProduct]:
    if isinstance(op, DirectMatMul):
        return _DirectUnitProduct if op.on_matrix_unit else _DirectProduct
    return MatrixUnitProduct if op.on_matrix_unit else PackedProduct


def _split(x: Tensor, repeat: Size) -> Tensor:
    """The third last axis as groups of `repeat`."""
    (*dims, heads, rows, columns), (*strides, head, row, column) = x.dims, x.shape.strides
    dims, strides = [*dims, heads // repeat, repeat, rows, columns], [*strides, head * repeat, head, row, column]
    return x.viewed(Shape(x.dtype, dims, strides))


@kernel(PackedConvolution)
def convolution(k: Kernel, op: PackedConvolution, result: Epilogue, x: Tensor, panels: Tensor) -> None:
    _product_for(op)(k, op, *as_matrices(op, result, x), panels, 1).write()


def as_matrices(op: PackedConvolution, result: Epilogue, x: Tensor) -> tuple[Epilogue, Tensor]:
    """The windows are a strided view of the padded input: for each group a row for each pixel, with no copy."""
    x = x.permuted(channels_first(len(x.dims)))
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

    return result.map(by_group), x.viewed(windows)


class _DirectProduct(BlockedProduct):
    def __init__(self, k: Kernel, op: Blocked, result: Epilogue, a: Tensor, b: Tensor, batch_axes: int) -> None:
        super().__init__(k, op, result, a, b, batch_axes)
        self.may_be_one_row = False

    def _pieces(self, task: Task, panel: Value, start: Value, length: Value) -> Pieces:
        assert isinstance(self.op, DirectMatMul)
        piece, width = self._scratch_piece(), self.tile.columns
        depth = self.depth if self.pieces.blocks == 1 else length
        spared = self.edge and (isinstance(self.columns, int) or not self.inlines)
        needed = self._is_edge(panel).select(self.edge * self.tile.lanes, width) if spared else width
        copy_panel(self.k, piece, task.b.part(0, start, self.depth), panel * width, depth, needed, self.op.scale)
        yield piece.pointer, None


class _DirectUnitProduct(MatrixUnitProduct):
    def _panel(self, task: Task, panel: Value, real: Value) -> tuple[Pointer, Pointer | None]:
        assert isinstance(self.op, DirectMatMul)
        k, width = self.k, self.tile.columns
        lines = k.scratch(self.tile.word, self.steps * self.tile.lines, width)
        with k.when(real):
            copy_panel(k, lines, task.b, panel * width, self.depth, width, self.op.scale)
            clear_rest(k, lines, self.depth)
        return lines.pointer, None


class PackedProduct(BlockedProduct):
    """Weights that are stored in 16 bits are widened as they are loaded, or for many rows a piece at a time."""

    def __init__(self, k: Kernel, op: Blocked, result: Epilogue, a: Tensor, b: Tensor, batch_axes: int) -> None:
        super().__init__(k, op, result, a, b, batch_axes)
        fewest = substitute(self.rows, {symbol.name: max(symbol.min, 1) for symbol in symbols(self.rows)})
        few = op.block_rows < _WIDENED_ROWS or at_most(self.rows + 1, _WIDENED_ROWS)
        self.may_widen = b.dtype != self.tile.word and not few
        self.may_not_widen = not self.may_widen or not at_most(_WIDENED_ROWS, fewest)
        self.inlines &= not (self.may_widen and self.may_not_widen)  # which would be twice the code

    def for_short_blocks(self) -> Self:
        self.may_not_widen = True
        return super().for_short_blocks()

    def _pieces(self, task: Task, panel: Value, start: Value, length: Value) -> Pieces:
        k, [(stored, ahead)] = self.k, super()._pieces(task, panel, start, length)
        many = task.rows >= _WIDENED_ROWS if self.may_widen and self.may_not_widen else k.constant(self.may_widen, BOOL)
        if self.may_not_widen:
            with k.when(~many):
                yield stored, ahead
        if self.may_widen:
            with k.when(many):
                piece, count = self._scratch_piece().pointer, widest_vector(self.tile.columns)
                with k.loop(length * self.tile.columns, step=count) as at:
                    (piece + at).store((stored + at).load(count))
                yield piece, ahead

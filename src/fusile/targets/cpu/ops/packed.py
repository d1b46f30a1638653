"""Products whose right operand lies in panels, as a microkernel reads it."""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Size, all_static, ceil_divide, product, static
from fusile.ir.dtypes import BFLOAT16, INT32, Array, DType, working_type
from fusile.ir.module import Instruction
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Shape
from fusile.ops.matmul import Contraction, MatMul
from fusile.ops.memory import unwrapped
from fusile.ops.views import inverse_order
from fusile.ops.window import Convolution, Windowed, channels_last
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.amx import Amx
from fusile.targets.cpu.microkernels.catalogue import KINDS
from fusile.targets.cpu.microkernels.microkernel import Microkernel


@dataclass(frozen=True)
class Pack(Op, name="pack"):
    """[..., depth, columns] as [..., panels, depth, width], with zeros after the last column.

    With `pairs`, each two rows are rounded to bfloat16, and make one row of words. Zeros make the rows of a panel a
    multiple of `lines`.
    """

    width: int
    pairs: bool = False
    lines: int = 1

    def infer(self, b: Shape) -> Shape:
        *stack, depth, columns = b.dims
        dtype, lines = (INT32, ceil_divide(depth, 2)) if self.pairs else (b.dtype, depth)
        return Shape(
            dtype, (*stack, ceil_divide(columns, self.width), ceil_divide(lines, self.lines) * self.lines, self.width)
        )

    def evaluate(self, b: Array) -> Array:
        b = extended(as_words(b.astype(BFLOAT16, copy=False)) if self.pairs else b, -2, self.lines)
        *stack, depth, columns = b.shape
        return (
            extended(b, -1, self.width).reshape(*stack, depth, -(-columns // self.width), self.width).swapaxes(-2, -3)
        )


def extended(array: Array, axis: int, multiple: int) -> Array:
    """With zeros at the end of an axis, up to a multiple."""
    widths = [(0, -size % multiple * (at == axis % array.ndim)) for at, size in enumerate(array.shape)]
    return np.pad(array, widths) if array.shape[axis] % multiple else array


def as_words(matrix: Array) -> Array:
    """The elements of consecutive rows side by side in int32."""
    count = INT32.itemsize // matrix.itemsize
    *stack, depth, columns = (whole := extended(matrix, -2, count)).shape
    words = np.empty((*stack, depth // count, columns, count), matrix.dtype)
    for row in range(count):
        words[..., row] = whole[..., row::count, :]
    return words.view(INT32)[..., 0]


def from_words(words: Array, dtype: DType) -> Array:
    *stack, lines, columns = words.shape
    elements = np.ascontiguousarray(words)[..., np.newaxis].view(dtype)
    return elements.swapaxes(-1, -2).reshape(*stack, lines * elements.shape[-1], columns)


def unpacked(panels: Array, columns: Size) -> Array:
    *stack, count, depth, width = panels.shape
    return panels.swapaxes(-2, -3).reshape(*stack, depth, count * width)[..., : static(columns)]


def _right_matrix(panels: Array, columns: Size, left: Array, depth: int) -> Array:
    """Panels hold pairs if the left operand is bfloat16. Otherwise they may hold a narrower type than it has."""
    matrix = unpacked(from_words(panels, BFLOAT16) if left.dtype == BFLOAT16 else panels, columns)
    return matrix[..., :depth, :].astype(working_type(left.dtype))


def _widened(x: Shape) -> Shape:
    return Shape(working_type(x.dtype), x.dims)


@dataclass(frozen=True, kw_only=True)
class Tiled(Contraction):
    """It runs on the microkernel of this name, whose tile has so many rows and vectors. Its result is the sums."""

    microkernel: str
    tile: tuple[int, int]

    @property
    def on_matrix_unit(self) -> bool:
        return issubclass(KINDS[self.microkernel], Amx)

    def microkernel_on(self, isa: Isa, dtype: DType) -> Microkernel:
        return KINDS[self.microkernel](isa, dtype, *self.tile)


@dataclass(frozen=True, kw_only=True)
class Blocked(Tiled):
    """A task takes at most `block_rows` rows by `block_panels` panels, and the depth in pieces of `block_depth`."""

    block_rows: int
    block_panels: int
    block_depth: int

    def accepts(self, a: Shape, *others: Shape) -> bool:
        return a.dims[-1] == 1 or a.strides[-1] == 1


@dataclass(frozen=True, kw_only=True)
class BlockedMatMul(Blocked):
    repeat: int = 1

    def flops(self, result: Shape, a: Shape, *others: Shape) -> Size:
        return 2 * result.elements * a.dims[-1]


@dataclass(frozen=True, kw_only=True)
class PackedMatMul(BlockedMatMul, name="packed_matmul"):
    columns: Size

    def infer(self, a: Shape, panels: Shape) -> Shape:
        a = _widened(a)
        return MatMul(self.repeat).infer(a, Shape(a.dtype, (*panels.dims[:-3], a.dims[-1], self.columns)))

    def evaluate(self, a: Array, panels: Array) -> Array:
        return MatMul(self.repeat).evaluate(a, _right_matrix(panels, self.columns, a, a.shape[-1]))


@dataclass(frozen=True, kw_only=True)
class DirectMatMul(BlockedMatMul, name="direct_matmul"):
    """Reads the right matrix where it lies, times `scale` and rounded to the left one's type.

    It packs a piece at a time in the first-level cache.
    """

    scale: float = 1.0

    def infer(self, a: Shape, b: Shape) -> Shape:
        return MatMul(self.repeat).infer(_widened(a), b)

    def evaluate(self, a: Array, b: Array) -> Array:
        return MatMul(self.repeat).evaluate(a, (b * b.dtype.type(self.scale)).astype(a.dtype))


@dataclass(frozen=True, kw_only=True)
class PackedConvolution(Windowed, Blocked, name="packed_convolution"):
    """Without padding. Each group's weights are a packed matrix of [*window and channels, filters].

    It takes [batch, *spatial, channels], so that the standard layout is one that it accepts.
    """

    groups: int
    window: Dims
    filters: Size

    def infer(self, x: Shape, panels: Shape) -> Shape:
        return self._result(_widened(x).permuted(channels_first(x.rank)), self.filters, self.window)

    def evaluate(self, x: Array, panels: Array) -> Array:
        window, filters, channels = all_static(self.window), static(self.filters), x.shape[-1] // self.groups
        matrices = _right_matrix(panels, filters // self.groups, x, static(product(window)) * channels)
        weights = np.moveaxis(matrices.swapaxes(1, 2).reshape(filters, *window, channels), -1, 1)
        plain = Convolution(strides=self.strides, dilations=self.dilations, pads=self.pads, groups=self.groups)
        return plain.evaluate(x.transpose(channels_first(x.ndim)), weights)

    def flops(self, result: Shape, x: Shape, *panels: Shape) -> Size:
        return 2 * result.elements * product(self.window) * (x.dims[-1] // self.groups)


def channels_first(rank: int) -> tuple[int, ...]:
    return inverse_order(channels_last(rank))


def is_depthwise(at: Instruction) -> bool:
    """Such a convolution has a kernel as it is."""
    op = unwrapped(at.op)
    return isinstance(op, Convolution) and op.is_depthwise(at.inputs[1].shape)


def narrow_filters(at: Instruction) -> int:
    """The filters in each group of a convolution whose groups are narrow enough to have a kernel as it is; else 0."""
    if not isinstance(op := unwrapped(at.op), Convolution):
        return 0
    filters, channels, *_ = at.inputs[1].dims
    if not isinstance(filters, int) or not isinstance(channels, int):
        return 0
    each = filters // op.groups
    return each if each in (1, 2, 4, 8) and 0 < channels <= min(2 * each, 8) else 0  # each channel repeats the code

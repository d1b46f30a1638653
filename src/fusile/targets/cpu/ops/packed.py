"""Products whose right operand lies in panels, as the register tile reads it."""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Size, all_static, ceil_divide, static
from fusile.ir.dtypes import Array
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Shape
from fusile.ops.matmul import Contraction, MatMul
from fusile.ops.window import Convolution, Windowed


@dataclass(frozen=True)
class Pack(Op, name="pack"):
    """[..., depth, columns] as [..., panels, depth, width], with zeros after the last column."""

    width: int

    def infer(self, b: Shape) -> Shape:
        *stack, depth, columns = b.dims
        return Shape(b.dtype, (*stack, ceil_divide(columns, self.width), depth, self.width))

    def evaluate(self, b: Array) -> Array:
        *stack, depth, columns = b.shape
        if spare := -columns % self.width:
            b = np.concatenate([b, np.zeros((*stack, depth, spare), b.dtype)], axis=-1)
        return b.reshape(*stack, depth, (columns + spare) // self.width, self.width).swapaxes(-2, -3)


def unpacked(panels: Array, columns: Size) -> Array:
    *stack, count, depth, width = panels.shape
    return panels.swapaxes(-2, -3).reshape(*stack, depth, count * width)[..., : static(columns)]


@dataclass(frozen=True, kw_only=True)
class Blocked(Contraction):
    """A task takes at most `block_rows` rows by `block_panels` panels, and the depth in pieces of `block_depth`."""

    block_rows: int
    block_panels: int
    block_depth: int


@dataclass(frozen=True, kw_only=True)
class BlockedMatMul(Blocked):
    repeat: int = 1

    def flops(self, result: Shape, a: Shape, *others: Shape) -> Size:
        return 2 * result.elements * a.dims[-1]

    def accepts(self, a: Shape, *others: Shape) -> bool:
        return a.dims[-1] == 1 or a.strides[-1] == 1


@dataclass(frozen=True, kw_only=True)
class PackedMatMul(BlockedMatMul, name="packed_matmul"):
    """The panels may hold a narrower type than the left matrix."""

    columns: Size

    def infer(self, a: Shape, panels: Shape) -> Shape:
        return MatMul(self.repeat).infer(a, Shape(a.dtype, (*panels.dims[:-3], panels.dims[-2], self.columns)))

    def evaluate(self, a: Array, panels: Array) -> Array:
        return MatMul(self.repeat).evaluate(a, unpacked(panels, self.columns).astype(a.dtype))


@dataclass(frozen=True, kw_only=True)
class DirectMatMul(BlockedMatMul, name="direct_matmul"):
    """Reads the right matrix where it lies, times `scale`, and packs a piece at a time in the first-level cache."""

    scale: float = 1.0

    def infer(self, a: Shape, b: Shape) -> Shape:
        return MatMul(self.repeat).infer(a, b)

    def evaluate(self, a: Array, b: Array) -> Array:
        return MatMul(self.repeat).evaluate(a, b * b.dtype.type(self.scale))


@dataclass(frozen=True, kw_only=True)
class PackedConvolution(Windowed, Blocked, name="packed_convolution"):
    """Without padding. Each group's weights are a packed matrix of [*window and channels, filters]."""

    groups: int
    window: Dims
    filters: Size

    def infer(self, x: Shape, panels: Shape) -> Shape:
        return self._result(x, self.filters, self.window)

    def evaluate(self, x: Array, panels: Array) -> Array:
        window, filters = all_static(self.window), static(self.filters)
        matrices = unpacked(panels, filters // self.groups).astype(x.dtype)
        weights = np.moveaxis(matrices.swapaxes(1, 2).reshape(filters, *window, x.shape[1] // self.groups), -1, 1)
        plain = Convolution(strides=self.strides, dilations=self.dilations, pads=self.pads, groups=self.groups)
        return plain.evaluate(x, weights)

    def flops(self, result: Shape, x: Shape, panels: Shape) -> Size:
        return 2 * result.elements * panels.dims[-2]

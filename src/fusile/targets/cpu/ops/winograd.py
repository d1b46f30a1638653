"""3x3 convolution by Winograd's minimal filtering.

A tile of `size` x `size` results takes (size + 2)^2 multiplications for each pair of channels instead of 9 size^2.
The transforms below work alike on arrays and on a kernel's values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.dims import Size, all_static, ceil_divide
from fusile.ir.dtypes import FLOAT32, Array
from fusile.ir.shape import Shape
from fusile.ops.matmul import Contraction
from fusile.ops.window import Windowed
from fusile.targets.cpu.ops.packed import Pack

Transform = Callable[[Sequence[Any]], list[Any]]

WINDOW = (3, 3)

# For the interpolation points 0, 1, -1, (2, -2) and infinity.
FILTER_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
SIZES = tuple(FILTER_TRANSFORMS)


def transform_input(d: Sequence[Any]) -> list[Any]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    first, last = 4 * (d[0] - d[2]) + far_even, (d[5] - d[3]) - 4 * far_odd
    return [first, even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, last]


def transform_output(m: Sequence[Any]) -> list[Any]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd - m[3]]
    far_even, far_odd = m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m[5]]


def on_both_axes(transform: Transform, square: Sequence[Sequence[Any]]) -> list[list[Any]]:
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]


def transform_weights(weights: Array, transform: Array, panels: int, width: int) -> Array:
    """[filters, channels, 3, 3] as [groups of `panels` panels, place in the tile, panel, channel, filter].

    That is the order in which the kernel reads them.
    """
    both = np.kron(transform, transform).astype(FLOAT32)
    by_tap = Pack(panels * width).evaluate(weights.reshape(*weights.shape[:2], 9).T)
    _, groups, channels, _ = by_tap.shape
    grouped = by_tap.reshape(9, groups, channels, panels, width).transpose(1, 0, 3, 2, 4).reshape(groups, 9, -1)
    transformed: Array = (both @ grouped).reshape(groups, len(both), panels, channels, width)
    return transformed


@dataclass(frozen=True, kw_only=True)
class WinogradConvolution(Windowed, Contraction, name="winograd_convolution"):
    """A task takes at most `block_tiles` tiles. If that gives fewer than `least_tasks`, the filters are split too."""

    size: int
    filters: int
    block_tiles: int
    least_tasks: int

    def infer(self, x: Shape, weights: Shape) -> Shape:
        return self._result(x, self.filters, WINDOW)

    def evaluate(self, x: Array, weights: Array) -> Array:
        return self._convolve(x, weights, 0, transform_output)

    def _convolve(self, x: Array, weights: Array, padding: float, transform_back: Transform) -> Array:
        size, span, (top, left, *_) = self.size, self.size + 2, all_static(self.pads)
        height, width = all_static(self.positions(x.shape[2:], WINDOW))
        down, across = -(-height // size), -(-width // size)
        padded = np.full((len(x), down * size + 2, across * size + 2, x.shape[1]), padding, x.dtype)
        padded[:, top : top + x.shape[2], left : left + x.shape[3]] = x.transpose(0, 2, 3, 1)
        tiles = [[padded[:, i::size, j::size][:, :down, :across] for j in range(span)] for i in range(span)]
        matrices = weights.transpose(1, 3, 0, 2, 4).reshape(span, span, x.shape[1], -1)[..., : self.filters]
        products = np.einsum(
            "ijnyxc,ijcf->ijnyxf", np.array(on_both_axes(transform_input, tiles)), matrices, optimize=True
        )
        results = np.array(on_both_axes(transform_back, list(products))).transpose(2, 5, 3, 0, 4, 1)
        return results.reshape(len(x), self.filters, down * size, across * size)[..., :height, :width]

    def flops(self, result: Shape, x: Shape, *others: Shape) -> Size:
        """Those that the products execute, which are fewer than the direct way's."""
        batch, filters, height, width = result.dims
        tiles = ceil_divide(height, self.size) * ceil_divide(width, self.size)
        return 2 * batch * tiles * (self.size + 2) ** 2 * x.dims[1] * filters

"""The quantized products in the forms that have kernels."""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT64, INT32, INT64, UINT8, Array, DType
from fusile.ir.shape import Shape
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Binary
from fusile.ops.quantize import QuantizeLinear
from fusile.ops.quantized_products import DequantizingMatMul, retyped
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.integer_panels import IntegerPanels
from fusile.targets.cpu.ops.packed import Blocked, PackedConvolution, as_words, channels_first, from_words, unpacked

NIBBLES = 2 * WORD
LARGEST_NIBBLE = 15


def as_nibbles(levels: Array) -> Array:
    """Eight rows of uint8 in one of int32: the first four in the low halves of its bytes."""
    words = as_words(levels)
    return np.asarray(words[..., 0::2, :] | words[..., 1::2, :] << 4)


def from_nibbles(words: Array) -> Array:
    halves = np.stack([words, words >> 4], axis=-2).reshape(*words.shape[:-2], -1, words.shape[-1])
    return from_words(halves, UINT8) & LARGEST_NIBBLE


@dataclass(frozen=True, kw_only=True)
class BlockedIntegers(Blocked):
    """`op(x, lines, places)`: the bytes `x` less `centre`, times `IntegerPanels`."""

    chain: int
    run: int  # the lines after which a chain starts anew
    centre: int = 0

    def flops(self, result: Shape, x: Shape, *panels: Shape) -> Size:
        lines, places = panels
        return 2 * result.elements * WORD * (lines.dims[-2] - places.dims[-1] + 1)

    def _operands(self, x: Array, lines: Array, places: Array) -> tuple[Array, Array]:
        return x.astype(FLOAT64) - self.centre, IntegerPanels(lines, places, self.chain).weights()


@dataclass(frozen=True, kw_only=True)
class PackedIntegerMatMul(BlockedIntegers, name="packed_integer_matmul"):
    columns: int

    def infer(self, a: Shape, *panels: Shape) -> Shape:
        return Shape(INT32, (*a.dims[:-1], self.columns))

    def evaluate(self, a: Array, *panels: Array) -> Array:
        a, weights = self._operands(a, *panels)
        return MatMul().evaluate(a, unpacked(weights[0], self.columns)).astype(INT64).astype(INT32)


@dataclass(frozen=True, kw_only=True)
class PackedIntegerConvolution(BlockedIntegers, PackedConvolution, name="packed_integer_convolution"):
    def infer(self, x: Shape, *panels: Shape) -> Shape:
        return self._result(retyped(x, INT32).permuted(channels_first(x.rank)), self.filters, self.window)

    def evaluate(self, x: Array, *panels: Array) -> Array:
        x, weights = self._operands(x, *panels)
        return super().evaluate(x, weights).astype(INT64).astype(INT32)


@dataclass(frozen=True, kw_only=True)
class PackedDequantizingMatMul(Blocked, name="packed_dequantizing_matmul"):
    """`op(a, levels, scales[, zeros])`: `dequantizing_matmul` on panels.

    A line holds one row of int8, or eight unsigned rows in the nibbles of int32.
    """

    columns: int
    group: int
    per_line: int

    def infer(self, a: Shape, *panels: Shape) -> Shape:
        return Shape(a.dtype, (*a.dims[:-1], self.columns))

    def evaluate(self, a: Array, *panels: Array) -> Array:
        levels, scales, *zeros = (unpacked(each, self.columns) for each in panels)
        if self.per_line == NIBBLES:
            levels = from_nibbles(levels)
        plain = DequantizingMatMul(group=self.group)
        return plain.evaluate(a, levels, scales, zeros[0] if zeros else np.zeros_like(scales))

    def flops(self, result: Shape, a: Shape, *panels: Shape) -> Size:
        return 2 * result.elements * a.dims[-1]


class RoundToByte(Binary, name="round_to_byte"):
    """`round_to_byte(steps, zero)`: `quantizelinear` with a scale of 1, to int8 or uint8."""

    def result_type(self, steps: Shape, zero: Shape) -> DType:
        return zero.dtype

    def evaluate(self, steps: Array, zero: Array) -> Array:
        return QuantizeLinear().evaluate(steps, np.ones((), steps.dtype), zero)

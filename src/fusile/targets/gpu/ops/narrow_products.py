"""Quantized products, in the forms that the kernels take."""

from collections.abc import Iterator

import numpy as np

from fusile.ir.dtypes import FLOAT32, INT16, UINT8, Array
from fusile.ir.guards import Guard
from fusile.ir.shape import Shape
from fusile.ops.matmul import MatMul
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul, retyped

CENTRE = 128  # Triton multiplies only signed bytes


class CentredMatMul(IntegerMatMul, name="centred_matmul"):
    """`(a - 128) @ b`, of uint8 and int8."""

    def evaluate(self, a: Array, b: Array) -> Array:
        return super().evaluate(a.astype(INT16) - CENTRE, b)


class CentredConvolution(IntegerConvolution, name="centred_convolution"):
    """`centred_convolution(x, weights, zero)`: likewise, after `x` was padded with `zero`."""

    def evaluate(self, x: Array, weights: Array, *zero: Array) -> Array:
        totals = weights.sum(tuple(range(1, weights.ndim)), np.int32, keepdims=True)[:, 0]
        return np.asarray(super().evaluate(x, weights, *zero) + (int(zero[0]) - CENTRE) * totals)


class Float8MatMul(MatMul, name="float8_matmul"):
    """Floats of 8 bits, with a result in float32."""

    def infer(self, a: Shape, b: Shape) -> Shape:
        return super().infer(retyped(a, FLOAT32), retyped(b, FLOAT32))


class NibbleMatMul(DequantizingMatMul, name="nibble_matmul"):
    """The levels' first half of the rows lies in the lower four bits of uint8, and their second half in the upper."""

    @staticmethod
    def packed(levels: Array) -> Array:
        lower, upper = np.split(levels.astype(UINT8), 2)
        return lower | upper << 4

    def requires(self, a: Shape, levels: Shape, *parameters: Shape) -> Iterator[Guard]:
        return super().requires(a, levels.resized(0, 2 * levels.dims[0]))

    def evaluate(self, a: Array, levels: Array, *parameters: Array) -> Array:
        return super().evaluate(a, np.vstack([levels & 15, levels >> 4]), *parameters)

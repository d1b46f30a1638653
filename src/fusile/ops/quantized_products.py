"""Products of quantized operands. `fold_quantization` makes them."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from fusile.ir.guards import Guard
from fusile.ir.shape import Shape
from fusile.ops.matmul import MatMul
from fusile.ops.quantize import RoundInBlocks
from fusile.ops.window import Convolution


def retyped(x: Shape, dtype: DType) -> Shape:
    return Shape(dtype, x.dims, x.strides)


def _wrapped(sums: Array) -> Array:
    """Sums of bytes are exact in float64, whose products NumPy computes far faster than those of integers."""
    return sums.astype(INT64).astype(INT32)


class IntegerMatMul(MatMul, name="integer_matmul"):
    """Unsigned bytes times a matrix of small integers, summed in int32."""

    def infer(self, a: Shape, b: Shape) -> Shape:
        return super().infer(retyped(a, INT32), retyped(b, INT32))

    def evaluate(self, a: Array, b: Array) -> Array:
        return _wrapped(super().evaluate(a.astype(FLOAT64), b.astype(FLOAT64)))


class IntegerConvolution(Convolution, name="integer_convolution"):
    """`integer_convolution(x, weights, zero)`: likewise, of `x - zero`. So the padding stands for `zero`."""

    def infer(self, x: Shape, weights: Shape, *zero: Shape) -> Shape:
        return super().infer(retyped(x, INT32), retyped(weights, INT32))

    def requires(self, x: Shape, weights: Shape, *zero: Shape) -> Iterator[Guard]:
        return super().requires(x, weights)

    def evaluate(self, x: Array, weights: Array, *zero: Array) -> Array:
        return _wrapped(super().evaluate(x.astype(FLOAT64) - zero[0], weights.astype(FLOAT64)))

    def flops(self, result: Shape, x: Shape, weights: Shape, *zero: Shape) -> Size:
        return super().flops(result, x, weights)


@dataclass(frozen=True)
class DequantizingMatMul(MatMul, name="dequantizing_matmul"):
    """`a @ ((levels - zeros) * scales)`, where each row of `scales` and `zeros` serves `group` rows of `levels`.

    With a `block`, `a` first goes through `round_in_blocks`. No block then lies in two groups.
    """

    group: int = 1
    block: int = 0

    def infer(self, a: Shape, levels: Shape, *parameters: Shape) -> Shape:
        return super().infer(a, retyped(levels, a.dtype))

    def requires(self, a: Shape, levels: Shape, *parameters: Shape) -> Iterator[Guard]:
        return super().requires(a, levels)

    def evaluate(self, a: Array, levels: Array, *parameters: Array) -> Array:
        a = RoundInBlocks(self.block).evaluate(a) if self.block else a
        return super().evaluate(a, self.weights(levels, *parameters))

    def weights(self, levels: Array, *parameters: Array) -> Array:
        scales, zeros = (each.repeat(self.group, axis=0)[: len(levels)] for each in parameters)
        weights: Array = (levels.astype(FLOAT32) - zeros) * scales
        return weights

    def flops(self, result: Shape, a: Shape, levels: Shape, *parameters: Shape) -> Size:
        return super().flops(result, a, levels)

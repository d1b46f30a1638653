"""Linear quantization. The scale and the zero point broadcast against the data."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, FLOAT64, UINT8, Array, DType, as_dtype, finite_range, is_float, is_integer
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Pointwise


def _check_scale(scale: Shape) -> None:
    if not is_float(scale.dtype):
        raise FusileError(f"the scale must be a float, not {scale.dtype}")


@dataclass(frozen=True)
class QuantizeLinear(Pointwise, name="quantizelinear"):
    """`x / scale + zero`, rounded half to even and saturated. The type is the zero point's, or else `dtype`."""

    dtype: DType = UINT8
    operand_counts = (2, 3)

    def __post_init__(self) -> None:
        vars(self).update(dtype=as_dtype(self.dtype))

    def result_type(self, x: Shape, scale: Shape, zero: Shape | None = None) -> DType:
        _check_scale(scale)
        return zero.dtype if zero else self.dtype

    @staticmethod
    def sum_type(scale: DType, result: DType) -> DType:
        """A float that holds the result's bounds exactly."""
        return FLOAT64 if scale == FLOAT64 or (is_integer(result) and result.itemsize > 2) else FLOAT32

    @staticmethod
    def limits(result: DType) -> tuple[float, float]:
        low, high = finite_range(result)
        return low, (high if float(high) == high else np.nextafter(float(high), 0).item())

    def evaluate(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        dtype = self.dtype if zero is None else zero.dtype
        wide = self.sum_type(scale.dtype, dtype)
        steps = np.asarray(x.astype(scale.dtype) / scale).astype(wide)
        if is_integer(dtype):
            steps = np.rint(steps)
        if zero is not None:
            steps = steps + zero.astype(wide)
        return np.asarray(np.clip(steps, *self.limits(dtype))).astype(dtype)


class DequantizeLinear(Pointwise, name="dequantizelinear"):
    """`(x - zero) * scale`, in the scale's type."""

    operand_counts = (2, 3)

    def result_type(self, x: Shape, scale: Shape, zero: Shape | None = None) -> DType:
        _check_scale(scale)
        return scale.dtype

    @staticmethod
    def product_type(x: DType, scale: DType) -> DType:
        return FLOAT64 if FLOAT64 in (x, scale) else FLOAT32

    def evaluate(self, x: Array, scale: Array, zero: Array | None = None) -> Array:
        wide = self.product_type(x.dtype, scale.dtype)
        steps = x.astype(wide) if zero is None else x.astype(wide) - zero.astype(wide)
        return np.asarray(steps * scale.astype(wide))


@dataclass(frozen=True)
class RoundInBlocks(Op, name="round_in_blocks"):
    """Float32 as it comes back from int8, where each `block` elements of a row share the scale that their peak sets.

    A row's last block may be shorter. A product that reads the result can sum each block in integers.
    """

    block: int
    limit: ClassVar[int] = 127
    least_scale: ClassVar[float] = float(np.finfo(FLOAT32).tiny)

    def infer(self, x: Shape) -> Shape:
        if type(x) is not Shape or x.dtype != FLOAT32 or not x.rank or self.block < 1:
            raise FusileError(f"it takes rows of float32 and a positive block, not {x} and {self.block}")
        return x.as_standard()

    def steps_and_scales(self, x: Array) -> tuple[Array, Array]:
        """As [..., blocks, block] and [..., blocks, 1]."""
        whole = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % self.block)])
        blocks = whole.reshape(*x.shape[:-1], whole.shape[-1] // self.block, self.block)
        scales = np.maximum(np.abs(blocks).max(-1, keepdims=True) / self.limit, self.least_scale)
        return np.rint(blocks / scales), scales

    def evaluate(self, x: Array) -> Array:
        steps, scales = self.steps_and_scales(x)
        return (steps * scales).reshape(*x.shape[:-1], steps.shape[-2] * self.block)[..., : x.shape[-1]]

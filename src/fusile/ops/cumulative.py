"""Operators whose result at each place on an axis combines the elements up to that place."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array, DType, is_float, working_type
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.pointwise import number_type
from fusile.ops.reduce import sum_type


@dataclass(frozen=True)
class Cumulative(Op):
    """The running total is kept in a wide type, and only its copies are rounded."""

    axis: int
    function: ClassVar[np.ufunc]

    def infer(self, x: Shape) -> Shape:
        return Shape.in_order(number_type(x), x.dims, x.order)

    def total_type(self, dtype: DType) -> DType:
        return working_type(dtype)

    def evaluate(self, x: Array) -> Array:
        wide = self.total_type(x.dtype)
        return self.function.accumulate(x.astype(wide, copy=False), self.axis, wide)

    def flops(self, result: Shape, x: Shape) -> Size:
        return x.elements

    def overwritable(self, x: Shape) -> Iterable[int]:
        return (0,)


class CumulativeSum(Cumulative, name="cumulative_sum"):
    function = np.add

    def total_type(self, dtype: DType) -> DType:
        return sum_type(dtype)


class CumulativeProduct(Cumulative, name="cumulative_product"):
    function = np.multiply


class CumulativeLogSumExp(Cumulative, name="cumulative_log_sum_exp"):
    function = np.logaddexp

    def infer(self, x: Shape) -> Shape:
        if not is_float(x.dtype):
            raise FusileError(f"it takes floats, not {x}")
        return super().infer(x)

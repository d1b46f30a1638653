"""Operators that combine the elements along some axes. A reduced axis stays, with size 1."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import FLOAT64, Array, DType, finite_range, is_float, working_type
from fusile.ir.op import Op
from fusile.ir.shape import Shape, leading_order
from fusile.ops.pointwise import Add, Binary, Max, Min, Mul


def neutral_element(combine: Binary, dtype: DType) -> float:
    """What a reduction of nothing gives."""
    lowest, highest = (-math.inf, math.inf) if is_float(dtype) else finite_range(dtype)
    return {Add(): 0, Mul(): 1, Max(): lowest, Min(): highest}[combine]


def sum_type(dtype: DType) -> DType:
    """In which a long sum keeps its digits, even if it is added up term by term."""
    return FLOAT64 if is_float(dtype) else dtype


@dataclass(frozen=True)
class Reduce(Op):
    axes: tuple[int, ...]
    combine: ClassVar[Binary]

    def infer(self, x: Shape) -> Shape:
        dims = [1 if axis in self.axes else dim for axis, dim in enumerate(x.dims)]
        return Shape.in_order(self.combine.infer(x, x).dtype, dims, x.order)

    def evaluate(self, x: Array) -> Array:
        ufunc: np.ufunc = type(self.combine).function  # type: ignore[assignment]
        terms, initial = x.astype(working_type(x.dtype), copy=False), neutral_element(self.combine, x.dtype)
        return np.asarray(ufunc.reduce(terms, self.axes, sum_type(x.dtype), keepdims=True, initial=initial))

    def flops(self, result: Shape, x: Shape) -> Size:
        return x.elements


class ReduceSum(Reduce, name="reduce_sum"):
    combine = Add()


class ReduceProd(Reduce, name="reduce_prod"):
    combine = Mul()


class ReduceMax(Reduce, name="reduce_max"):
    combine = Max()


class ReduceMin(Reduce, name="reduce_min"):
    combine = Min()


@dataclass(frozen=True)
class Softmax(Op, name="softmax"):
    """`simplify` spells it out, so that it fuses like any other chain."""

    axis: int = -1

    def infer(self, x: Shape) -> Shape:
        if not is_float(x.dtype):
            raise FusileError(f"it takes floats, not {x}")
        return Shape.in_order(x.dtype, x.dims, leading_order(x.dims, [x]))

    def evaluate(self, x: Array) -> Array:
        x = x.astype(working_type(x.dtype), copy=False)
        powers = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return np.asarray(powers / powers.sum(self.axis, FLOAT64, keepdims=True).astype(x.dtype))

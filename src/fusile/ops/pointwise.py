"""Operators that compute each element from the same place in their operands, which broadcast as in NumPy."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import BOOL, STRING, Array, DType, as_dtype, is_float, is_integer, working_type
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.region import Region
from fusile.ir.shape import Order, Shape, broadcast_dims, broadcast_guards, leading_order

_DOMAINS: dict[str, Callable[[DType], bool]] = {
    "anything": lambda dtype: True,
    "numbers": lambda dtype: dtype not in (STRING, BOOL),
    "numbers or booleans": lambda dtype: dtype != STRING,
    "floats": is_float,
    "integers": is_integer,
    "integers or booleans": lambda dtype: is_integer(dtype) or dtype == BOOL,
}


def number_type(*inputs: Shape) -> DType:
    if not _DOMAINS["numbers"](dtype := common_type(*inputs)):
        raise FusileError(f"it takes numbers, not {inputs[0]}")
    return dtype


def common_type(*inputs: Shape) -> DType:
    if any(shape.dtype != inputs[0].dtype for shape in inputs):
        raise FusileError(f"its operands must have one type, not {' and '.join(str(x.dtype) for x in inputs)}")
    return inputs[0].dtype


class Pointwise(Op):
    """The result is packed. If an operand of the full size is permuted, the result is permuted likewise."""

    function: ClassVar[Callable[..., Any]]
    operand_counts: ClassVar[tuple[int, ...]] = (1,)
    domain: ClassVar[str] = "numbers"

    def result_type(self, *inputs: Any, **_: Any) -> DType:
        return common_type(*inputs)

    def infer(self, *inputs: Shape) -> Shape:
        if len(inputs) not in self.operand_counts:
            raise FusileError(f"it takes {' or '.join(map(str, self.operand_counts))} operands, not {len(inputs)}")
        if not all(type(shape) is Shape and _DOMAINS[self.domain](shape.dtype) for shape in inputs):
            raise FusileError(f"it takes tensors of {self.domain}, not {' and '.join(map(str, inputs))}")
        dims = broadcast_dims(*(shape.dims for shape in inputs))
        return Shape.in_order(self.result_type(*inputs), dims, leading_order(dims, inputs))

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        dims = [shape.dims for shape in inputs]
        return broadcast_guards(broadcast_dims(*dims), *dims)

    def evaluate(self, *inputs: Any, **_: Any) -> Any:
        return type(self).function(*(x.astype(working_type(x.dtype), copy=False) for x in inputs))

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return result.elements

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        return range(len(inputs))

    def forward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.spread(inputs[operand].dims, self.infer(*inputs).dims)

    def backward_region(self, operand: int, region: Region, inputs: Sequence[Shape]) -> Region:
        return region.gathered(inputs[operand].dims)


class Binary(Pointwise):
    operand_counts = (2,)


class FloatFunction(Pointwise):
    domain = "floats"


class Comparison(Binary):
    domain = "anything"

    def result_type(self, a: Shape, b: Shape) -> DType:
        common_type(a, b)
        return BOOL


class Bitwise(Binary):
    domain = "integers or booleans"


class Copy(Pointwise):
    """A pointwise operator that only moves data."""

    domain = "anything"

    def evaluate(self, x: Array) -> Array:
        return x.copy()

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return 0


class Contiguous(Copy, name="contiguous"):
    """A copy in standard layout. It is dropped if no reader needs that."""

    def infer(self, *inputs: Shape) -> Shape:
        result = super().infer(*inputs)
        return Shape(result.dtype, result.dims)


@dataclass(frozen=True)
class Layout(Copy, name="layout"):
    """A packed copy whose axes lie in `order`, slowest first."""

    order: Order

    def infer(self, *inputs: Shape) -> Shape:
        result = super().infer(*inputs)
        if sorted(self.order) != list(range(result.rank)):
            raise FusileError(f"the order {list(self.order)} does not fit a tensor of rank {result.rank}")
        return Shape.in_order(result.dtype, result.dims, self.order)


@dataclass(frozen=True)
class Convert(Pointwise, name="convert"):
    """To another type. A float loses its fraction on the way to an integer, and an integer wraps."""

    dtype: DType
    domain = "numbers or booleans"

    def __post_init__(self) -> None:
        vars(self).update(dtype=as_dtype(self.dtype))

    def result_type(self, x: Shape) -> DType:
        return self.dtype

    def evaluate(self, x: Array) -> Array:
        return x.astype(working_type(x.dtype), copy=False).astype(self.dtype)


class Fill(Binary, name="fill"):
    """`fill(value, buffer)`: a tensor like `buffer` that holds the one element of `value` everywhere."""

    domain = "numbers or booleans"

    def infer(self, *inputs: Shape) -> Shape:
        super().infer(*inputs)
        value, buffer = inputs
        if value.elements != 1:
            raise FusileError(f"the value must have one element, unlike {value}")
        return Shape.in_order(buffer.dtype, buffer.dims, buffer.order)

    def result_type(self, value: Shape, buffer: Shape) -> DType:
        return buffer.dtype

    def evaluate(self, value: Array, buffer: Array) -> Array:
        return np.full(buffer.shape, value.reshape(()).astype(buffer.dtype))


class Where(Pointwise, name="where"):
    function = np.where
    operand_counts = (3,)
    domain = "anything"

    def result_type(self, condition: Shape, a: Shape, b: Shape) -> DType:
        if condition.dtype != BOOL:
            raise FusileError(f"the condition must be boolean, not {condition.dtype}")
        return common_type(a, b)


class Clip(Pointwise, name="clip"):
    """`clip(x, low, high)`"""

    operand_counts = (3,)

    @staticmethod
    def function(x: Array, low: Array, high: Array) -> Any:
        return np.minimum(np.maximum(x, low), high)


class Add(Binary, name="add"):
    function = np.add


class Sub(Binary, name="sub"):
    function = np.subtract


class Mul(Binary, name="mul"):
    function = np.multiply


class Div(Binary, name="div"):
    """Integers are divided toward zero, and by zero give zero."""

    @staticmethod
    def function(a: Array, b: Array) -> Any:
        return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


class Remainder(Binary, name="remainder"):
    """What `div` leaves over. It has the dividend's sign."""

    function = np.fmod


class Pow(Binary, name="pow"):
    function = np.power
    domain = "floats"


class IntegerPow(Binary, name="integer_pow"):
    """Exact, and wraps like `mul`. A negative power is divided toward zero, like `div`."""

    domain = "integers"

    @staticmethod
    def function(base: Array, exponent: Array) -> Any:
        reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
        return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


class Max(Binary, name="max"):
    """NaN wins, as in `min`, `clip` and `relu`."""

    function = np.maximum
    domain = "numbers or booleans"


class Min(Binary, name="min"):
    function = np.minimum
    domain = "numbers or booleans"


class Neg(Pointwise, name="neg"):
    function = np.negative


class Abs(Pointwise, name="abs"):
    function = np.abs


class Relu(Pointwise, name="relu"):
    @staticmethod
    def function(x: Array) -> Any:
        return np.maximum(x, x.dtype.type(0))


class Equal(Comparison, name="equal"):
    function = np.equal


class Less(Comparison, name="less"):
    function = np.less


class LessEqual(Comparison, name="less_equal"):
    function = np.less_equal


class IsNaN(FloatFunction, name="isnan"):
    function = np.isnan

    def result_type(self, x: Shape) -> DType:
        return BOOL


class And(Bitwise, name="bit_and"):
    function = np.bitwise_and


class Or(Bitwise, name="bit_or"):
    function = np.bitwise_or


class Xor(Bitwise, name="bit_xor"):
    function = np.bitwise_xor


class Not(Bitwise, name="bit_not"):
    function = np.invert
    operand_counts = (1,)


class ShiftLeft(Binary, name="shift_left"):
    """A count that is negative, or not below the type's width, shifts every bit out."""

    function = np.left_shift
    domain = "integers"


class ShiftRight(Binary, name="shift_right"):
    """A signed type keeps its sign. Counts are as in `shift_left`."""

    function = np.right_shift
    domain = "integers"


class Floor(FloatFunction, name="floor"):
    function = np.floor


class Ceil(FloatFunction, name="ceil"):
    function = np.ceil


class Round(FloatFunction, name="round"):
    """Halves go to the even neighbour."""

    function = np.rint


class Sqrt(FloatFunction, name="sqrt"):
    function = np.sqrt


class Exp(FloatFunction, name="exp"):
    function = np.exp


class Log(FloatFunction, name="log"):
    function = np.log


class Expm1(FloatFunction, name="expm1"):
    function = np.expm1


class Log1p(FloatFunction, name="log1p"):
    function = np.log1p


class Sin(FloatFunction, name="sin"):
    function = np.sin


class Cos(FloatFunction, name="cos"):
    function = np.cos


class Atan(FloatFunction, name="atan"):
    function = np.arctan


class Tanh(FloatFunction, name="tanh"):
    function = np.tanh


class Erf(FloatFunction, name="erf"):
    function = np.vectorize(math.erf, otypes=[np.float64])


class Sigmoid(FloatFunction, name="sigmoid"):
    @staticmethod
    def function(x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

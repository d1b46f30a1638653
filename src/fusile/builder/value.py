"""The tensors that importers compute with. Arithmetic on them builds instructions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fusile.builder.tracking import TRACKED_ELEMENTS, TRACKED_TYPES, is_symbolic, track
from fusile.ir.builtins import Element, Literal
from fusile.ir.dims import Expr, Size, product
from fusile.ir.dtypes import INT64, Array, DType, is_integer
from fusile.ir.evaluate import fold
from fusile.ir.module import Instruction
from fusile.ir.op import Op, normalize_axes, normalize_axis
from fusile.ir.shape import Dims, Shape, TupleShape
from fusile.ops import pointwise, views
from fusile.ops.indexing import Concat, Gather, Iota
from fusile.ops.matmul import MatMul
from fusile.ops.reduce import ReduceMax, ReduceMin, ReduceSum
from fusile.ops.sizes import Sizes

_WIDEST_CONCAT = 128  # operands
_FOLDED_AT_ONCE = 256  # elements; larger constants wait for the pass


@dataclass(frozen=True, eq=False)
class Value:
    instruction: Instruction
    symbolic: Array | None = None  # the contents as sizes, if they are known and not all constant

    @property
    def shape(self) -> Shape:
        return self.instruction.shape

    @property
    def dims(self) -> Dims:
        return self.shape.dims

    @property
    def dtype(self) -> DType:
        return self.shape.dtype

    @property
    def rank(self) -> int:
        return self.shape.rank

    @property
    def data(self) -> Array | None:
        """The contents, if this is a literal."""
        op = self.instruction.op
        return op.data if isinstance(op, Literal) else None

    @property
    def sizes(self) -> Array | None:
        """The contents as an object array of sizes, if they are known."""
        if self.data is not None and self.dtype in TRACKED_TYPES and self.data.size <= TRACKED_ELEMENTS:
            return self.data.astype(object)
        return self.symbolic

    @property
    def parts(self) -> list[Value]:
        """The results of an operator that has several."""
        assert isinstance(self.shape, TupleShape)
        return [Value(Element(index)(self.instruction)) for index in range(len(self.shape.parts))]

    def axis(self, axis: int) -> int:
        """`axis`, checked and counted from the front."""
        return normalize_axis(axis, self.rank)

    def like(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return from_sizes(operand).astype(self.dtype) if isinstance(operand, Expr) else constant(operand, self.dtype)

    def _with(self, op: Op, other: Operand) -> Value:
        return apply(op, self, self.like(other))

    def __add__(self, other: Operand) -> Value:
        return self._with(pointwise.Add(), other)

    def __sub__(self, other: Operand) -> Value:
        return self._with(pointwise.Sub(), other)

    def __mul__(self, other: Operand) -> Value:
        return self._with(pointwise.Mul(), other)

    def __truediv__(self, other: Operand) -> Value:
        return self._with(pointwise.Div(), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __matmul__(self, other: Value) -> Value:
        return apply(MatMul(), self, other)

    def __neg__(self) -> Value:
        return apply(pointwise.Neg(), self)

    def __abs__(self) -> Value:
        return apply(pointwise.Abs(), self)

    def __invert__(self) -> Value:
        return apply(pointwise.Not(), self)

    def __and__(self, other: Operand) -> Value:
        return self._with(pointwise.And(), other)

    def __or__(self, other: Operand) -> Value:
        return self._with(pointwise.Or(), other)

    def __lt__(self, other: Operand) -> Value:
        return self._with(pointwise.Less(), other)

    def __le__(self, other: Operand) -> Value:
        return self._with(pointwise.LessEqual(), other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Value:
        return self._with(pointwise.Equal(), other)

    def at_least(self, other: Operand) -> Value:
        return self._with(pointwise.Max(), other)

    def at_most(self, other: Operand) -> Value:
        return self._with(pointwise.Min(), other)

    def exp(self) -> Value:
        return apply(pointwise.Exp(), self)

    def log(self) -> Value:
        return apply(pointwise.Log(), self)

    def sqrt(self) -> Value:
        return apply(pointwise.Sqrt(), self)

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else apply(pointwise.Convert(dtype), self)

    def reshape(self, *dims: Size) -> Value:
        return self if dims == self.dims else apply(views.Reshape(dims), self)

    def unsqueeze(self, *axes: int) -> Value:
        """With axes of size 1 at these places of the result."""
        new, old = normalize_axes(axes, self.rank + len(axes)), iter(self.dims)
        return self.reshape(*(1 if axis in new else next(old) for axis in range(self.rank + len(axes))))

    def squeeze(self, *axes: int) -> Value:
        gone = normalize_axes(axes, self.rank)
        return self.reshape(*(dim for axis, dim in enumerate(self.dims) if axis not in gone))

    def transpose(self, *order: int) -> Value:
        return apply(views.Transpose(order), self)

    def move_axis(self, source: int, destination: int) -> Value:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def broadcast(self, *dims: Size) -> Value:
        return self if dims == self.dims else apply(views.Broadcast(dims), self)

    def slice(self, axis: int, start: Size, end: Size, step: int = 1) -> Value:
        """Needs 0 <= start <= end <= size."""
        return apply(views.Slice((axis,), (start,), (end,), (step,)), self)

    def reverse(self, *axes: int) -> Value:
        return apply(views.Reverse(axes), self)

    def gather(self, indices: Value, axis: int = 0) -> Value:
        return apply(Gather(axis), self, indices)

    def sum(self, *axes: int) -> Value:
        """The axes stay, with size 1, as in `max`, `min` and `mean`."""
        return apply(ReduceSum(axes), self)

    def max(self, *axes: int) -> Value:
        return apply(ReduceMax(axes), self)

    def min(self, *axes: int) -> Value:
        return apply(ReduceMin(axes), self)

    def mean(self, *axes: int) -> Value:
        """That of integers is rounded toward zero, and is right even if their sum does not fit their type."""
        count = product(self.dims[axis] for axis in axes)
        if not is_integer(self.dtype):
            return self.sum(*axes) / count
        if self.dtype.itemsize < 8:
            return (self.astype(INT64).sum(*axes) / count).astype(self.dtype)
        # The upper halves give an estimate. What it leaves of the sum is small, so there the wrapping cancels out.
        estimate = (self / 2**32).sum(*axes) / count * 2**32
        rest = self.sum(*axes) - estimate * count
        mean, left = estimate + rest / count, rest - rest / count * count
        return mean - ((mean > 0) & (left < 0)).astype(self.dtype) + ((mean < 0) & (left > 0)).astype(self.dtype)


Operand: TypeAlias = Value | float | Expr  # a number takes the type of the tensor beside it


def apply(op: Op, *operands: Value) -> Value:
    """`op` on `operands`. Small constants and sizes are computed at once, because shapes may depend on them."""
    instruction = op(*(operand.instruction for operand in operands))
    elements = instruction.shape.elements
    if instruction.op.binds or (isinstance(elements, int) and elements <= _FOLDED_AT_ONCE):
        data = [operand.data for operand in operands]
        if all(item is not None for item in data) and (literal := fold(instruction, data)):
            return Value(literal)
    if operands and isinstance(elements, int) and elements <= TRACKED_ELEMENTS and instruction.dtype in TRACKED_TYPES:
        known = [sizes for operand in operands if (sizes := operand.sizes) is not None]
        if len(known) == len(operands) and (sizes := track(instruction, known)) is not None:
            return from_sizes(sizes, instruction.dtype)
    return Value(instruction)


def constant(data: ArrayLike, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    with np.errstate(all="ignore"):
        return Value(Literal(array if dtype is None else array.astype(dtype, copy=False))())


def from_sizes(sizes: Size | Sequence[Size] | Array, dtype: DType = INT64) -> Value:
    """A tensor that holds these sizes."""
    array = np.asarray(sizes, object)
    if not is_symbolic(array):
        return constant(array.astype(INT64), dtype)
    instruction = views.Reshape(array.shape)(Sizes(tuple(array.flat))())
    return Value(instruction if dtype == INT64 else pointwise.Convert(dtype)(instruction), array)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """One of `chosen` and `otherwise` must be a tensor, to give the type."""
    typed = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(typed, Value)
    return apply(pointwise.Where(), condition, typed.like(chosen), typed.like(otherwise))


def concat(parts: Iterable[Value], axis: int) -> Value:
    """A wide one is nested, since each edit of an operand costs its reader's width. No copy comes of that."""
    parts = list(parts)
    while len(parts) > _WIDEST_CONCAT:
        parts = [apply(Concat(axis), *parts[at : at + _WIDEST_CONCAT]) for at in range(0, len(parts), _WIDEST_CONCAT)]
    return apply(Concat(axis), *parts)


def iota(length: Size) -> Value:
    return apply(Iota(length))

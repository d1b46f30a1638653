"""Arithmetic, comparisons and logic."""

import math
from functools import reduce

from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, constant, from_sizes, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import imports
from fusile.ir.dims import at_most
from fusile.ir.dtypes import FLOAT64, INT64, is_float, is_integer, is_signed, working_type
from fusile.ir.op import Op
from fusile.ops import pointwise

_SAME_MEANING: dict[str, type[Op]] = {
    "Abs": pointwise.Abs,
    "Add": pointwise.Add,
    "And": pointwise.And,
    "Atan": pointwise.Atan,
    "BitwiseAnd": pointwise.And,
    "BitwiseNot": pointwise.Not,
    "BitwiseOr": pointwise.Or,
    "BitwiseXor": pointwise.Xor,
    "Ceil": pointwise.Ceil,
    "Cos": pointwise.Cos,
    "Div": pointwise.Div,
    "Equal": pointwise.Equal,
    "Exp": pointwise.Exp,
    "Expm1": pointwise.Expm1,
    "Floor": pointwise.Floor,
    "IsNaN": pointwise.IsNaN,
    "Less": pointwise.Less,
    "LessOrEqual": pointwise.LessEqual,
    "Log": pointwise.Log,
    "Log1p": pointwise.Log1p,
    "Mul": pointwise.Mul,
    "Neg": pointwise.Neg,
    "Not": pointwise.Not,
    "Or": pointwise.Or,
    "Relu": pointwise.Relu,
    "Round": pointwise.Round,
    "Sigmoid": pointwise.Sigmoid,
    "Sin": pointwise.Sin,
    "Sqrt": pointwise.Sqrt,
    "Sub": pointwise.Sub,
    "Tanh": pointwise.Tanh,
    "Xor": pointwise.Xor,
}


def _import_as(kind: str, op: Op) -> None:
    @imports(kind)
    def same_meaning(*operands: Value) -> Value:
        return apply(op, *operands)


for _kind, _op in _SAME_MEANING.items():
    _import_as(_kind, _op())


@imports("Greater")
def greater(a: Value, b: Value) -> Value:
    return a > b


@imports("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


@imports("Where")
def where_(condition: Value, x: Value, y: Value) -> Value:
    return where(condition, x, y)


@imports("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@imports("Erf")
@widened
def erf(x: Value) -> Value:
    return apply(pointwise.Erf(), x)


@imports("Sign")
def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x) if is_signed(x.dtype) else x)


@imports("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = x.astype(working_type(x.dtype))  # some narrow types have no infinity to compare with
    if detect_negative and detect_positive:
        return abs(x).equals(math.inf)
    if detect_negative or detect_positive:
        return x.equals(math.inf if detect_positive else -math.inf)
    return constant(False).broadcast(*x.dims)


@imports("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    """The result has the divisor's sign, or with `fmod` the dividend's."""
    if not fmod and a.sizes is not None and b.sizes is not None and all(at_most(1, size) for size in b.sizes.flat):
        return from_sizes(a.sizes % b.sizes, a.dtype)
    rest = apply(pointwise.Remainder(), a, b)
    if fmod or not is_signed(a.dtype):
        return rest
    moved = where(apply(pointwise.Xor(), rest < 0, b < 0), rest + b, rest)
    return where(rest.equals(0), where(b < 0, b.like(-0.0), 0) if is_float(a.dtype) else 0, moved)


@imports("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise FusileError(f"the direction is 'LEFT' or 'RIGHT', not {direction!r}")
    return apply(pointwise.ShiftLeft() if direction == "LEFT" else pointwise.ShiftRight(), x, count)


@imports("Pow")
def power(x: Value, y: Value) -> Value:
    if is_integer(x.dtype) and is_integer(y.dtype):
        common = x.dtype if x.dtype == y.dtype else INT64
        return apply(pointwise.IntegerPow(), x.astype(common), y.astype(common)).astype(x.dtype)
    common = x.dtype if x.dtype == y.dtype else working_type(x.dtype) if is_float(x.dtype) else FLOAT64
    return apply(pointwise.Pow(), x.astype(common), y.astype(common)).astype(x.dtype)


@imports("Mean")
def mean(*operands: Value) -> Value:
    total = sum_(*(x.astype(working_type(x.dtype)) for x in operands))
    return (total / len(operands)).astype(operands[0].dtype)


@imports("Sum")
def sum_(*operands: Value) -> Value:
    return reduce(Value.__add__, operands)


@imports("Max")
def max_(*operands: Value) -> Value:
    return reduce(Value.at_least, operands)


@imports("Min")
def min_(*operands: Value) -> Value:
    return reduce(Value.at_most, operands)

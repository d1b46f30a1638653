"""Arithmetic, comparisons and logic."""

from functools import reduce

from fusile.builder import arithmetic, trigonometry
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import imports
from fusile.ir.dtypes import working_type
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

imports("Erf")(arithmetic.erf)
imports("IsInf")(arithmetic.is_inf)
imports("Mod")(arithmetic.modulo)
imports("Pow")(arithmetic.power)
imports("Sign")(arithmetic.sign)
imports("Acos")(trigonometry.acos)
imports("Acosh")(trigonometry.acosh)
imports("Asin")(trigonometry.asin)
imports("Asinh")(trigonometry.asinh)
imports("Atanh")(trigonometry.atanh)
imports("Cosh")(trigonometry.cosh)
imports("Sinh")(trigonometry.sinh)
imports("Tan")(trigonometry.tan)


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


@imports("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise FusileError(f"the direction is 'LEFT' or 'RIGHT', not {direction!r}")
    return apply(pointwise.ShiftLeft() if direction == "LEFT" else pointwise.ShiftRight(), x, count)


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

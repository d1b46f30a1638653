"""Arithmetic, comparisons and logic."""

from functools import reduce

from fusile.frontend.registry import imports
from fusile.frontend.value import Value, apply, where
from fusile.ir.dtypes import FLOAT64, is_float
from fusile.ir.op import Op
from fusile.ops import pointwise

_SAME_MEANING: dict[str, type[Op]] = {
    "Abs": pointwise.Abs,
    "Add": pointwise.Add,
    "And": pointwise.And,
    "Ceil": pointwise.Ceil,
    "Cos": pointwise.Cos,
    "Div": pointwise.Div,
    "Equal": pointwise.Equal,
    "Erf": pointwise.Erf,
    "Exp": pointwise.Exp,
    "Floor": pointwise.Floor,
    "IsNaN": pointwise.IsNaN,
    "Less": pointwise.Less,
    "LessOrEqual": pointwise.LessEqual,
    "Log": pointwise.Log,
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


@imports("Pow")
def power(x: Value, y: Value) -> Value:
    common = x.dtype if is_float(x.dtype) else FLOAT64
    return apply(pointwise.Pow(), x.astype(common), y.astype(common)).astype(x.dtype)


@imports("Sum")
def sum_(*operands: Value) -> Value:
    return reduce(Value.__add__, operands)


@imports("Max")
def max_(*operands: Value) -> Value:
    return reduce(Value.at_least, operands)


@imports("Min")
def min_(*operands: Value) -> Value:
    return reduce(Value.at_most, operands)

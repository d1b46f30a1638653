"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and as scalar tensors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.numbers import int_oo

from fusile.builder.context import Context
from fusile.builder.value import Value, apply, constant, from_sizes, where
from fusile.frontends.torch.tensors import Untranslatable
from fusile.ir.dims import Dim, Size, ceil_divide, maximum, minimum, product
from fusile.ir.dtypes import FLOAT64, INT64
from fusile.ops import pointwise
from fusile.ops.sizes import ReadSize

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_divide,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
    "Abs": lambda size: maximum(size, -size),
}


def _folded(op: pointwise.Binary) -> Callable[..., Value]:
    return lambda *operands: reduce(partial(apply, op), operands)


_ON_SCALARS: dict[str, Callable[..., Value]] = {  # of float64, or else of booleans
    **{name: _folded(getattr(pointwise, name)()) for name in ("Add", "Mul", "Min", "Max", "And", "Or")},
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], _folded(pointwise.Pow())),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], operator.truediv),
    **dict.fromkeys(["FloorToInt", "floor"], partial(apply, pointwise.Floor())),
    **dict.fromkeys(["CeilToInt", "ceiling"], partial(apply, pointwise.Ceil())),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], lambda x: x.astype(INT64).astype(FLOAT64)),
    "RoundToInt": partial(apply, pointwise.Round()),
    "ToFloat": lambda x: x,
    "Abs": abs,
    "OpaqueUnaryFn_sqrt": Value.sqrt,
    "OpaqueUnaryFn_exp": Value.exp,
    "OpaqueUnaryFn_log": Value.log,
    "Where": where,
    "Equality": Value.equals,
    "Unequality": lambda a, b: ~a.equals(b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Not": operator.invert,
}


def expression(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


@dataclass
class Symbols:
    """What each of a graph's symbols stands for."""

    holds_at_least_two: bool  # Dynamo compiles anew for a size of 0 or 1; an exported program takes them all the same
    _sizes: dict[sympy.Basic, Size] = field(default_factory=dict)
    _scalars: dict[sympy.Basic, Value] = field(default_factory=dict)  # an integer here becomes a size only on need

    def unknown(self, number: Any) -> set[sympy.Symbol]:
        if isinstance(number, int):
            return set()
        return set(expression(number).free_symbols) - self._sizes.keys() - self._scalars.keys()

    def input_size(self, number: int | torch.SymInt, name: str) -> int | Dim:
        """For an axis of an input. Unless `number` is plain, that is a new symbol with the given name."""
        if (formula := expression(number)).is_Integer:
            return int(formula)
        if isinstance(known := self._sizes.get(formula), Dim):
            return known
        assert not isinstance(number, int)
        bounds = number.node.shape_env.bound_sympy(formula)
        least = int(max(bounds.lower, 0)) if self.holds_at_least_two or bounds.lower > 2 else 0
        dim = Dim(name, min=least, max=None if bounds.upper == int_oo else int(bounds.upper))
        self.learn_size(number, dim)
        return dim

    def learn_size(self, number: Any, size: Size) -> None:
        """Solves for the one symbol in `number` that is not known yet, if there is one."""
        if len(unknown := self.unknown(number)) == 1:
            [symbol] = unknown
            offset, term = expression(number).as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if rest == symbol:
                self._sizes[symbol] = (size - int(offset)) // int(factor)

    def learn_scalar(self, number: Any, scalar: Value) -> None:
        if (symbol := expression(number)) in self.unknown(number):
            self._scalars[symbol] = scalar

    def translated(self, context: Context, number: Any) -> Size | Value:
        """An integer as a size, and any other number as a tensor."""
        if isinstance(number, torch.SymFloat | torch.SymBool):
            return self._scalar(context, expression(number))
        return self.size(context, number)

    def size(self, context: Context, number: int | torch.SymInt) -> Size:
        if isinstance(number, int):
            return number
        if (formula := expression(number)) in self._scalars and formula not in self._sizes:
            self._read(context, formula, number.node.shape_env.bound_sympy(formula).lower >= 0)
        return self._size(context, formula)

    def _read(self, context: Context, symbol: sympy.Symbol, is_length: bool) -> None:
        scalar = self._scalars[symbol].astype(INT64)
        if is_length and scalar.sizes is None:
            self._sizes[symbol] = dim = context.fresh_size()
            context.emit(apply(ReadSize(dim), scalar))
        else:
            [self._sizes[symbol]] = context.sizes(scalar)

    def _size(self, context: Context, formula: sympy.Basic) -> Size:
        if formula.is_Integer:
            return int(formula)
        if formula not in self._sizes:
            kind, parts = type(formula).__name__, formula.args
            if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] >= 0:
                kind, parts = "Mul", parts[:1] * int(parts[1])
            if kind in _ON_SIZES and all(part.is_integer for part in parts):
                self._sizes[formula] = _ON_SIZES[kind](*(self._size(context, part) for part in parts))
            else:
                [self._sizes[formula]] = context.sizes(self._scalar(context, formula).astype(INT64))
        return self._sizes[formula]

    def _scalar(self, context: Context, formula: sympy.Basic) -> Value:
        kind = type(formula).__name__
        if formula in (sympy.true, sympy.false):
            return constant(bool(formula))
        if formula.is_Number:
            return constant(float(formula))
        if formula in self._scalars:
            return self._scalars[formula].astype(FLOAT64)
        if kind in _ON_SCALARS:
            return _ON_SCALARS[kind](*(self._scalar(context, part) for part in formula.args))
        if formula in self._sizes or (kind in _ON_SIZES and all(part.is_integer for part in formula.args)):
            return from_sizes(self._size(context, formula)).astype(FLOAT64)
        raise Untranslatable(f"Fusile cannot compute the number {formula}")

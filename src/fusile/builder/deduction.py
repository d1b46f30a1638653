"""Deducing sizes that `tracking` cannot follow, because they hold only under guards.

Exporters write `int(n * 0.5)` or `ceil(n / 7)` as float arithmetic. While its numbers are small, that gives what
fractions would. Anything else, such as a factor of 0.1, is left for the run to compute.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.builder.tracking import TRACKED_ELEMENTS, TRACKED_TYPES, divide_toward_zero, range_guards, track
from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, ceil_divide, is_unwieldy, maximum, minimum, symbols, value_of
from fusile.ir.dtypes import BOOL, FLOAT32, FLOAT64, Array, is_float
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, ancestors
from fusile.ir.op import Op
from fusile.ops import pointwise
from fusile.ops.indexing import Concat, Gather
from fusile.ops.sizes import Sizes
from fusile.ops.views import View

# Two roundings to float32 move a fraction whose numerator is below 2**23 by less than 1 / denominator, which is
# too little to reach an integer.
_LIMIT = 2**23 - 1
_MAX_ROUNDINGS = 2
ROOMY_SIZE = 2**16  # a guard must hold up to here, because each call that breaks it costs a compile


@dataclass(frozen=True)
class Ratio:
    """A float that is this fraction if `roundings` is 0 or the fraction is whole, and otherwise close to it."""

    numerator: Size
    denominator: int = 1
    roundings: int = 0


def _aligned(combine: Callable[[Size, Size], Size]) -> Callable[[Ratio, Ratio], Ratio | None]:
    """A rounded operand may meet only an integer, as two errors could add up where the exact result is whole."""

    def rule(a: Ratio, b: Ratio) -> Ratio | None:
        roundings = a.roundings + b.roundings
        if roundings and min(a.denominator, b.denominator) != 1:
            return None
        common = math.lcm(a.denominator, b.denominator)
        numerators = (x.numerator * (common // x.denominator) for x in (a, b))
        return Ratio(combine(*numerators), common, roundings and roundings + 1)

    return rule


def _multiply(a: Ratio, b: Ratio) -> Ratio | None:
    return None if a.roundings or b.roundings else Ratio(a.numerator * b.numerator, a.denominator * b.denominator)


def _divide(a: Ratio, b: Ratio) -> Ratio | None:
    if a.roundings or b.roundings or not isinstance(b.numerator, int) or b.numerator <= 0:
        return None
    denominator = a.denominator * b.numerator
    return Ratio(a.numerator * b.denominator, denominator, roundings=int(denominator.bit_count() > 1))


_ON_RATIOS: dict[type[Op], Callable[..., Ratio | None]] = {
    pointwise.Add: _aligned(lambda a, b: a + b),
    pointwise.Sub: _aligned(lambda a, b: a - b),
    pointwise.Max: _aligned(maximum),
    pointwise.Min: _aligned(minimum),
    pointwise.Mul: _multiply,
    pointwise.Div: _divide,
    pointwise.Neg: lambda x: Ratio(-x.numerator, x.denominator, x.roundings),
    pointwise.Floor: lambda x: Ratio(x.numerator // x.denominator),
    pointwise.Ceil: lambda x: Ratio(ceil_divide(x.numerator, x.denominator)),
}


def deduce_sizes(root: Instruction) -> tuple[Array, list[Guard]] | None:
    """The contents of an integer tensor as sizes, and what those rest on. None if the run must tell."""
    guards: list[Guard] = []
    known: dict[Instruction, Array] = {}
    for at in ancestors(root, stop=lambda at: not _is_small(at)):
        if not all(operand in known for operand in at.inputs):
            return None
        contents = np.asarray(_contents(at, [known[operand] for operand in at.inputs], guards), object)
        if any(item is None or (isinstance(item, Ratio) and not _confine(item, guards)) for item in contents.flat):
            return None
        guards += range_guards(contents.flat, at.dtype)
        known[at] = contents
    return (known[root], guards) if root in known else None


def _is_small(at: Instruction) -> bool:
    elements = at.shape.elements
    return at.dtype in (*TRACKED_TYPES, FLOAT32, FLOAT64) and isinstance(elements, int) and elements <= TRACKED_ELEMENTS


def _contents(at: Instruction, operands: list[Array], guards: list[Guard]) -> Any:
    def each(rule: Callable[..., Any], *arrays: Array) -> Any:
        return np.frompyfunc(rule, len(arrays), 1)(*arrays)

    from_floats = any(is_float(operand.dtype) for operand in at.inputs)
    match at.op:
        case Literal(data) if is_float(at.dtype):
            return each(lambda x: Ratio(*x.as_integer_ratio()) if math.isfinite(x) else None, data.astype(object))
        case Literal(data):
            return data.astype(object)
        case Sizes(values):
            return values
        case pointwise.Convert(dtype) if from_floats and is_float(dtype):
            return each(lambda x: _ON_RATIOS[pointwise.Add](x, Ratio(0)), *operands)  # it may round again
        case pointwise.Convert(dtype) if is_float(dtype):
            return each(Ratio, *operands)
        case pointwise.Convert(dtype) if from_floats and dtype != BOOL:
            return each(lambda x: divide_toward_zero(x.numerator, x.denominator), *operands)
        case op if from_floats and not isinstance(op, View | Concat | Gather):
            return each(_ON_RATIOS[type(op)], *operands) if type(op) in _ON_RATIOS else None
        case pointwise.Equal():
            return each(lambda a, b: _equal(a, b, guards), *operands)
    return track(at, operands)


def _equal(a: Size, b: Size, guards: list[Guard]) -> bool | None:
    """PyTorch's `expand` asks whether each size is -1, which one such as `n - 1` hardly ever is."""
    verdict = Guard(a, "==", b).verdict()
    if verdict is None and b == -1:
        guards.append(Guard(0, "<=", a))
        return False
    return verdict


def _confine(ratio: Ratio, guards: list[Guard]) -> bool:
    """Adds the guards under which the float is as close to `ratio` as that claims. False if they are too tight."""
    roomy = {symbol.name: int(min(ROOMY_SIZE, symbol.bounds[1])) for symbol in symbols(ratio.numerator)}
    guards += [Guard(-_LIMIT, "<=", ratio.numerator), Guard(ratio.numerator, "<=", _LIMIT)]
    small = max(abs(value_of(ratio.numerator, roomy)), ratio.denominator) <= _LIMIT
    return small and not is_unwieldy(ratio.numerator) and ratio.roundings <= _MAX_ROUNDINGS

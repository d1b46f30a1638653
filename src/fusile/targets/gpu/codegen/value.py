"""Typed expressions. A value is a scalar or a block, and blocks broadcast as in NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from fusile.ir.dtypes import BFLOAT16, BOOL, UINT8, DType, as_dtype, is_integer

_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64")
TYPES = {BOOL: "tl.int1", BFLOAT16: "tl.bfloat16"} | {as_dtype(name): f"tl.{name}" for name in _NAMES}
FLOAT8_TYPES = {as_dtype("float8_e4m3fn"): "tl.float8e4nv", as_dtype("float8_e5m2"): "tl.float8e5"}
"""They are Triton's floats only for the matrix units, and elsewhere bytes."""
TYPES |= dict.fromkeys(FLOAT8_TYPES, "tl.uint8")

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


def stored_type(dtype: DType) -> DType:
    """What Triton is told of memory that holds `dtype`."""
    return UINT8 if dtype == BOOL or dtype in FLOAT8_TYPES else dtype


def _infix(
    symbol: str, neutral: int | None = None, gives: DType | None = None
) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    """An operator and its reflection. An integer's `neutral` operand is left out, which keeps addresses short."""

    def forward(a: Value, b: Operand) -> Value:
        if isinstance(b, int) and b == neutral and is_integer(a.dtype):
            return a
        return Value(f"({a} {symbol} {a.operand(b)})", a.dtype if gives is None else gives)

    def reflected(b: Value, a: Operand) -> Value:
        return forward(b, a) if symbol in "+*" else forward(b.like(a), b)

    return forward, reflected


@dataclass(frozen=True, eq=False)
class Value:
    """Operators keep Triton's meanings: `//` and `%` round toward zero, and `/` may be two ulps off."""

    text: str
    dtype: DType

    __add__, __radd__ = _infix("+", neutral=0)
    __sub__, __rsub__ = _infix("-", neutral=0)
    __mul__, __rmul__ = _infix("*", neutral=1)
    __truediv__, __rtruediv__ = _infix("/")
    __floordiv__, __rfloordiv__ = _infix("//", neutral=1)
    __mod__, __rmod__ = _infix("%")
    __and__, __rand__ = _infix("&")
    __or__, __ror__ = _infix("|")
    __xor__, __rxor__ = _infix("^")
    __lshift__, __rlshift__ = _infix("<<")
    __rshift__, __rrshift__ = _infix(">>")
    __lt__ = _infix("<", gives=BOOL)[0]
    __le__ = _infix("<=", gives=BOOL)[0]
    __gt__ = _infix(">", gives=BOOL)[0]
    __ge__ = _infix(">=", gives=BOOL)[0]
    equals = _infix("==", gives=BOOL)[0]
    differs = _infix("!=", gives=BOOL)[0]

    def __str__(self) -> str:
        return self.text

    def __neg__(self) -> Value:
        """Triton's own minus subtracts from zero, which loses the sign of a float's zero."""
        return 0 - self if is_integer(self.dtype) else self * -1.0

    def __abs__(self) -> Value:
        return self.call("tl.abs")

    def __invert__(self) -> Value:
        return self.equals(False) if self.dtype == BOOL else self ^ self.like((~np.zeros((), self.dtype)).item())

    def like(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else constant(number, self.dtype)

    def operand(self, other: Operand) -> str:
        """Triton gives a plain number the type of the value beside it."""
        plain = type(other) is int and self.dtype.kind == "i" and self.dtype.itemsize >= 4 and abs(other) < 1 << 31
        return str(other if plain else self.like(other))

    def call(self, function: str, *others: Operand, **options: object) -> Value:
        settings = (f"{name}={value}" for name, value in options.items())
        return Value(
            f"{function}({', '.join([self.text, *(str(self.like(x)) for x in others), *settings])})", self.dtype
        )

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == BOOL else Value(f"{self}.to({TYPES[dtype]})", dtype)

    def bits_as(self, dtype: DType) -> Value:
        return Value(f"{self}.to({TYPES[dtype]}, bitcast=True)", dtype)

    def select(self, chosen: Operand, other: Operand) -> Value:
        typed = chosen if isinstance(chosen, Value) else other
        assert isinstance(typed, Value)
        return Value(f"tl.where({self}, {typed.like(chosen)}, {typed.like(other)})", typed.dtype)

    def times_plus(self, factor: Operand, term: Operand) -> Value:
        """Rounded once. No other product is contracted with a sum."""
        return self.call("tl.fma", factor, term)

    def is_nan(self) -> Value:
        return self.differs(self)

    def spread(self, *block: int) -> Value:
        return Value(f"tl.broadcast_to({self}, {list(block)})", self.dtype)


def constant(number: float, dtype: DType) -> Value:
    if dtype.kind == "f" and (not math.isfinite(number) or (number == 0 and math.copysign(1, number) < 0)):
        bits = np.array(number, dtype).view(f"i{dtype.itemsize}")  # Triton has no literal for these
        return constant(bits.item(), bits.dtype).bits_as(dtype)
    return Value(f"tl.full([], {float(number) if dtype.kind == 'f' else int(number)!r}, {TYPES[dtype]})", dtype)


def every(conditions: Iterable[Value | None]) -> Value | None:
    """None stands for a condition that always holds."""
    given = [condition for condition in conditions if condition is not None]
    return reduce(operator.and_, given) if given else None

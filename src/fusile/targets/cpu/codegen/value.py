"""Scalars and vectors in registers. Arithmetic on them emits instructions, and a scalar spreads to fit a vector."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np

from fusile.ir.dims import Expr
from fusile.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64, DType
from fusile.targets.cpu.codegen.isa import Isa


class Emitter(Protocol):
    """What values need of the function that they are in."""

    isa: Isa

    def do(self, instruction: str) -> None: ...
    def emit(self, instruction: str) -> str: ...
    def call(self, name: str, operands: Sequence[Any], result: str = ..., align: int | None = ...) -> str: ...
    def constant(self, number: float, dtype: DType) -> Value: ...
    def size(self, size: Expr) -> Value: ...
    def index(self, operand: Operand) -> Value: ...


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    floats = {2: "half", 4: "float", 8: "double"}
    scalar = "i1" if dtype == BOOL else floats[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
    scalar = "bfloat" if dtype == BFLOAT16 else scalar
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How the name of an intrinsic spells the type."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(bool(number)).lower() if dtype == BOOL else str(int(number))


@dataclass(frozen=True, eq=False)
class Value:
    function: Emitter
    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value has no truth in Python; use `when` or `select`.")

    def like(self, other: Operand) -> Value:
        """A number takes this value's type."""
        if isinstance(other, Expr):
            return self.function.size(other).convert(self.dtype)
        return other if isinstance(other, Value) else self.function.constant(other, self.dtype)

    def splat(self, lanes: int) -> Value:
        if lanes in (1, self.lanes):
            return self
        assert self.lanes == 1, f"{self.lanes} lanes meet {lanes}"
        if not self.text.startswith("%"):
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        vector = type_name(self.dtype, lanes)
        first = self._make(f"insertelement {vector} poison, {self}, i32 0", lanes=lanes)
        return first._make(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def _make(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        return Value(
            self.function, self.function.emit(instruction), self.dtype if dtype is None else dtype, lanes or self.lanes
        )

    def _matched(self, *others: Operand) -> list[Value]:
        values = [self, *map(self.like, others)]
        assert all(value.dtype == self.dtype for value in values), [value.dtype for value in values]
        return [value.splat(max(value.lanes for value in values)) for value in values]

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return {"f": floating, "i": signed}.get(self.dtype.kind, unsigned)

    def _binary(self, opcode: str, other: Operand, dtype: DType | None = None) -> Value:
        a, b = self._matched(other)
        return a._make(f"{opcode} {a}, {b.text}", dtype)

    def __add__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fadd contract", "add", "add"), other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fsub contract", "sub", "sub"), other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fmul contract", "mul", "mul"), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Value:
        """Integers are divided toward zero, and the divisor must not be zero."""
        return self._binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """For indices, which are not negative; so is `%`."""
        return self._binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", other)

    def __neg__(self) -> Value:
        return self._make(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        """The shift must be less than the width; so must that of `>>`."""
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("", "ashr", "lshr"), other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fcmp ogt", "icmp sgt", "icmp ugt"), other, BOOL)

    def __ge__(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fcmp oge", "icmp sge", "icmp uge"), other, BOOL)

    def equals(self, other: Operand) -> Value:
        return self._binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other, BOOL)

    def is_nan(self) -> Value:
        return self._binary("fcmp uno", 0, BOOL)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """Two plain numbers are int64."""
        typed = next((x for x in (chosen, otherwise) if isinstance(x, Value)), self.function.constant(0, INT64))
        a, b = (x.splat(self.lanes) for x in typed.like(chosen)._matched(otherwise))
        return a._make(f"select {self}, {a}, {b}")

    def at_least(self, other: Operand) -> Value:
        """A NaN in `self` stays, and one in `other` is lost. This is one instruction on x86."""
        return (self < other).select(other, self)

    def at_most(self, other: Operand) -> Value:
        return (self > other).select(other, self)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", factor, addend) if self.dtype.kind == "f" else self * factor + addend

    def rounded(self) -> Value:
        """A product that no addition may fuse with."""
        return self.intrinsic("arithmetic.fence")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """`llvm.NAME` on operands of this type."""
        values = self._matched(*others)
        first = values[0]
        call = self.function.call(f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}", values, first.type)
        return Value(self.function, call, first.dtype, first.lanes)

    def libm(self, name: str, *others: Operand) -> Value:
        """The C library's function, lane by lane."""
        values = self._matched(*others)
        symbol = name + "f" * (self.dtype == FLOAT32)
        calls = (
            self.function.call(symbol, [x.lane(at) for x in values], type_name(self.dtype))
            for at in range(values[0].lanes)
        )
        return pack([Value(self.function, call, self.dtype) for call in calls])

    def convert(self, dtype: DType) -> Value:
        """As NumPy's `astype`. A float that is out of an integer's range gives some integer."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if source.kind == "f" and dtype.kind != "f" and dtype.itemsize < 8 and dtype != INT32:
            return self.convert(INT32 if dtype.itemsize < 4 else INT64).convert(dtype)
        if source.kind == "f":
            widens = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
            opcode = {"f": widens, "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            opcode = self._by_kind("", "sitofp", "uitofp")
        elif source == BOOL or dtype.itemsize > source.itemsize:
            opcode = self._by_kind("", "sext", "zext")
        else:
            opcode = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        result = self._make(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype)
        return result._make(f"freeze {result}") if opcode in ("fptosi", "fptoui") else result

    def nearest_integer(self) -> Value:
        """As an int32, in whose range it must be. Halves go to the even neighbour."""
        name = f"llvm.lrint.{type_suffix(INT32, self.lanes)}.{type_suffix(self.dtype, self.lanes)}"
        return Value(self.function, self.function.call(name, [self], type_name(INT32, self.lanes)), INT32, self.lanes)

    def binade(self) -> Value:
        """Of a float32, the power of two that is left without its sign and its mantissa."""
        return (self.bitcast(INT32) & 0x7F80_0000).bitcast(FLOAT32)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits, in as many lanes of `dtype` as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self._make(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def as_bits(self) -> Value:
        """A mask of 8, 16, 32 or 64 lanes as an unsigned integer, with the first lane lowest."""
        return self._make(f"bitcast {self} to i{self.lanes}", np.dtype(f"u{self.lanes // 8}"), 1)

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self._make(f"extractelement {self}, i32 {index}", lanes=1)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        if len(indices) == 1:
            return self.lane(indices[0])
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        return self._make(f"shufflevector {self}, {self if other is None else other}, {mask}", lanes=len(indices))

    def halves(self) -> tuple[Value, Value]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes in one."""
        return self if self.lanes == 1 else combine(*self.halves()).fold(combine)

    def bits(self) -> Value:
        """An int64 with a bit for each lane of a mask, from the lowest on."""
        word = self.function.emit(f"bitcast {self} to i{self.lanes}")
        return self._make(f"{'bitcast' if self.lanes == 64 else 'zext'} i{self.lanes} {word} to i64", INT64, 1)

    def count(self) -> Value:
        """Of the lanes of a mask that are on."""
        return self.bits().intrinsic("ctpop")

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return Value(self.function, self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], "i1"), BOOL)


Operand: TypeAlias = Value | float | Expr


def pack(scalars: Sequence[Value]) -> Value:
    """A vector of these lanes."""
    first, lanes = scalars[0], len(scalars)
    if lanes == 1:
        return first
    vector = Value(first.function, "poison", first.dtype, lanes)
    for index, scalar in enumerate(scalars):
        vector = vector._make(f"insertelement {vector}, {scalar}, i32 {index}")
    return vector

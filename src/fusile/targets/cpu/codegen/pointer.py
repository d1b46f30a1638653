"""Addresses, loads and stores. The 16-bit floats are float32 in registers, and a bool is a byte in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fusile.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT64, UINT8, DType, as_dtype
from fusile.targets.cpu.codegen.intrinsics import as_bfloat16
from fusile.targets.cpu.codegen.value import Emitter, Operand, Value, type_name, type_suffix

_UINT16, _UINT32 = as_dtype("uint16"), as_dtype("uint32")

NATIVE_TYPES = frozenset(
    [BOOL, FLOAT16, BFLOAT16, *map(np.dtype, ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))]
)


def _stored_type(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else _UINT16 if dtype in (FLOAT16, BFLOAT16) else dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class _Widened(Value):
    """A float32 that remembers the bfloat16 that it is, since LLVM would round it again."""

    stored: Value


def _decoded(stored: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        wide = (stored.convert(_UINT32) << 16).bitcast(FLOAT32)
        return _Widened(wide.function, wide.text, FLOAT32, wide.lanes, stored=stored)
    return stored.bitcast(FLOAT16).convert(FLOAT32) if dtype == FLOAT16 else stored.convert(dtype)


def _encoded(value: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        if isinstance(value, _Widened):
            return value.stored
        bits = value.bitcast(_UINT32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.is_nan().select(0x7FC0, nearest_even).convert(_UINT16)
    return value.convert(FLOAT16).bitcast(_UINT16) if dtype == FLOAT16 else value.convert(_stored_type(dtype))


def rounded_to(value: Value, dtype: DType) -> Value:
    """`value` as it would come back from memory of this type."""
    return _decoded(_encoded(value, dtype), dtype) if dtype in (FLOAT16, BFLOAT16) else value


def flushed_to_bfloat16(value: Value) -> Value:
    """As `rounded_to`, for a processor that has an instruction for it."""
    return _decoded(as_bfloat16(value).bitcast(_UINT16), BFLOAT16)


def _opaque(mask: Value) -> Value:
    """The same lanes, by way of an empty piece of assembly that LLVM cannot see through."""
    emit, bits = mask.function.emit, f"i{mask.lanes}"
    word = emit(f"bitcast {mask} to {bits}")
    word = emit(f'call {bits} asm "", "=r,0"({bits} {word}) nounwind willreturn memory(none)')
    return replace(mask, text=emit(f"bitcast {bits} {word} to {mask.type}"))


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Adding a vector gives a vector of addresses, which gathers and scatters."""

    function: Emitter
    text: str
    dtype: DType = UINT8
    lanes: int = 1

    @property
    def type(self) -> str:
        return "ptr" if self.lanes == 1 else f"<{self.lanes} x ptr>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __add__(self, elements: Operand) -> Pointer:
        offset = self.function.index(elements)
        if offset.text == "0":
            return self
        text = self.function.emit(f"getelementptr {type_name(_stored_type(self.dtype))}, {self}, {offset}")
        return Pointer(self.function, text, self.dtype, max(self.lanes, offset.lanes))

    def cast(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def _masked(self, action: str, lanes: int) -> str:
        addresses = "p0" if self.lanes == 1 else f"v{lanes}p0"
        return f"llvm.masked.{action}.{type_suffix(_stored_type(self.dtype), lanes)}.{addresses}"

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes that `mask` turns off are not touched, and read as zero."""
        stored, lanes = _stored_type(self.dtype), max(lanes, self.lanes)
        kind = type_name(stored, lanes)
        if lanes == 1 or (mask is None and self.lanes == 1):
            text = self.function.emit(f"load {kind}, {self}, align 1")
        else:
            active = self.function.constant(True, BOOL) if mask is None else mask
            operands: list[Value | Pointer] = [
                self,
                active.splat(lanes),
                self.function.constant(0, stored).splat(lanes),
            ]
            text = self.function.call(
                self._masked("load" if self.lanes == 1 else "gather", lanes), operands, kind, align=0
            )
        return _decoded(Value(self.function, text, stored, lanes), self.dtype)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        if not isinstance(value, Value):
            value = self.function.constant(0, self.dtype).like(value)
        stored = _encoded(value, self.dtype).splat(self.lanes)
        if stored.lanes == 1 or (mask is None and self.lanes == 1):
            self.function.do(f"store {stored}, {self}, align 1")
        else:
            active = self.function.constant(True, BOOL) if mask is None else mask
            active = active.splat(stored.lanes)
            if self._needs_opaque_mask(stored):
                active = _opaque(active)
            name = self._masked("store" if self.lanes == 1 else "scatter", stored.lanes)
            self.function.call(name, [stored, self, active], align=1)

    def _needs_opaque_mask(self, stored: Value) -> bool:
        """AVX-512 can narrow integers as it stores them. If LLVM 22 knows that one lane of such a store is on, it
        writes that lane at its former width, over the neighbours."""
        may_be_narrowed = stored.dtype.kind != "f" and stored.dtype.itemsize < 8
        return may_be_narrowed and self.lanes == 1 and "+avx512" in self.function.isa.features

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(value)

    def load_pointer(self, dtype: DType = UINT8) -> Pointer:
        return Pointer(self.function, self.function.emit(f"load ptr, {self}"), dtype)

    def store_pointer(self, pointer: Pointer) -> None:
        self.function.do(f"store {pointer}, {self}")

    def equals(self, other: Pointer) -> Value:
        return Value(self.function, self.function.emit(f"icmp eq {self}, {other.text}"), BOOL)

    def is_null(self) -> Value:
        return Value(self.function, self.function.emit(f"icmp eq {self}, null"), BOOL)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address is safe."""
        self.function.call("llvm.prefetch.p0", [self, *(self.function.constant(n, _UINT32) for n in (0, 2, 1))])

    def atomic_load(self) -> Value:
        """The atomic operations work on int64, and are sequentially consistent."""
        return Value(self.function, self.function.emit(f"load atomic i64, {self} seq_cst, align 8"), INT64)

    def atomic_publish(self, value: Operand) -> None:
        """A store that makes earlier writes visible, without waiting for that."""
        self.function.do(f"store atomic {self.function.index(value)}, {self} release, align 8")

    def atomic_update(self, operation: str, value: Operand) -> Value:
        """`add`, `sub` or `xchg`. Returns the old value."""
        text = self.function.emit(f"atomicrmw {operation} {self}, {self.function.index(value)} seq_cst")
        return Value(self.function, text, INT64)

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        pair = self.function.emit(f"cmpxchg {self}, {expected}, {new} seq_cst seq_cst")
        return Value(self.function, self.function.emit(f"extractvalue {{i64, i1}} {pair}, 1"), BOOL)

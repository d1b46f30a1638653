"""Dot products of bytes. Each int32 lane is a word of four: unsigned ones on the left, and signed ones on the right."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import reduce

from fusile.ir.dtypes import INT8, INT16, INT32, UINT8, DType
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.value import Value, type_name

WORD = 4  # bytes


class Dot(Enum):
    VNNI = auto()
    ARM = auto()  # it takes signed bytes on both sides
    PAIRS = auto()  # x86 without VNNI sums pairs of products in 16 bits, where they saturate
    PORTABLE = auto()

    @staticmethod
    def of(isa: Isa) -> "Dot":
        if isa.has("avxvnni") or (isa.has("avx512vnni") and isa.has("avx512vl")):
            return Dot.VNNI
        return Dot.PAIRS if isa.has("ssse3") else Dot.ARM if isa.has("dotprod") else Dot.PORTABLE

    @property
    def centre(self) -> int:
        """What it takes off each byte on the left."""
        return 128 if self is Dot.ARM else 0


def add_dots(total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
    """`total` plus the dot product of each step's left and right words.

    With `Dot.PAIRS`, the products of all steps meet in 16 bits: those of the words' low halves, and those of their
    high halves. The caller must know that both sums fit.
    """
    isa = total.function.isa
    steps = [(a.splat(total.lanes), b) for a, b in steps]
    if (dot := Dot.of(isa)) is Dot.PAIRS:
        return total + _sum_pairs(steps)
    for a, b in steps:
        if dot is Dot.VNNI:
            size = min(WORD * total.lanes, 64 if isa.has("avx512vnni") else 32)
            total = _call(f"x86.avx512.vpdpbusd.{8 * size}", INT32, size, total, a.bitcast(UINT8), b.bitcast(INT8))
        elif dot is Dot.ARM:
            total = _call("aarch64.neon.sdot.v4i32.v16i8", INT32, 16, total, a.bitcast(INT8) ^ -128, b.bitcast(INT8))
        else:
            total = sum(((a >> bit & 0xFF) * (b << 24 - bit >> 24) for bit in range(0, 32, 8)), total)
    return total


def add_half_dots(total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
    """Likewise for words of two int16, where the processor has `Dot.PAIRS`."""
    size = _pair_bytes(total)
    halves = ((a.splat(total.lanes).bitcast(INT16), b.bitcast(INT16)) for a, b in steps)
    return sum((_call(_PAIR_INSTRUCTIONS[size][1], INT32, size, *pair) for pair in halves), total)


_PAIR_INSTRUCTIONS = {
    16: ("x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    32: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    64: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}


def _pair_bytes(words: Value) -> int:
    isa = words.function.isa
    return min(WORD * words.lanes, 64 if isa.has("avx512bw") else 32 if isa.has("avx2") else 16)


def _sum_pairs(steps: Sequence[tuple[Value, Value]]) -> Value:
    size = _pair_bytes(steps[0][1])
    of_bytes, of_halves = _PAIR_INSTRUCTIONS[size]
    halves = reduce(Value.__add__, (_call(of_bytes, INT16, size, a.bitcast(UINT8), b.bitcast(INT8)) for a, b in steps))
    return _call(of_halves, INT32, size, halves, halves.like(1).splat(halves.lanes))


def _call(name: str, result: DType, size: int, *operands: Value) -> Value:
    """An intrinsic for registers of `size` bytes. Unlike arithmetic, LLVM would not split it to fit wider vectors."""
    first, lanes = operands[0], size // result.itemsize
    if first.lanes * first.dtype.itemsize > size:
        low, high = (_call(name, result, size, *part) for part in zip(*(x.halves() for x in operands), strict=True))
        return low.shuffle(range(2 * low.lanes), high)
    k = first.function
    return Value(k, k.call(f"llvm.{name}", operands, type_name(result, lanes)), result, lanes)

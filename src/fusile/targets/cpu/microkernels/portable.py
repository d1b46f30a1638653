"""Microkernels in plain arithmetic, which LLVM maps to any processor: to the FMA of AVX2, AVX-512 and NEON."""

from collections.abc import Sequence

from fusile.ir.dtypes import INT32, UINT8
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel


class MultiplyAdd(Microkernel):
    name = "multiply_add"

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)] = steps
        return a.multiply_add(b, total)


class WidenedBytes(Microkernel):
    """Takes its words apart, and multiplies in 32 bits."""

    name, types = "widened_bytes", (UINT8, INT32)
    row_share, unroll, pace = 2, 1, 8

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)] = steps
        return sum(((a >> bit & 0xFF) * (b << 24 - bit >> 24) for bit in range(0, 32, 8)), total)

"""x86's dot product of four unsigned bytes with four signed ones, `vpdpbusd`."""

from collections.abc import Sequence
from typing import ClassVar

from fusile.ir.dtypes import INT8, INT32, UINT8
from fusile.targets.cpu.codegen.intrinsics import call_intrinsic
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel


class _Vnni(Microkernel):
    types = UINT8, INT32
    widest: ClassVar[int]  # register, in bytes

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)], size = steps, min(self.isa.vector_bytes, self.widest)
        return call_intrinsic(f"x86.avx512.vpdpbusd.{8 * size}", INT32, size, total, a.bitcast(UINT8), b.bitcast(INT8))


class AvxVnni(_Vnni):
    name, needs, widest = "avx_vnni", ("avxvnni",), 32


class Avx512Vnni(_Vnni):
    name, needs, widest = "avx512_vnni", ("avx512vnni", "avx512vl"), 64

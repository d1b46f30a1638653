"""x86's dot product of two bfloat16 with two, `vdpbf16ps`. It takes subnormal numbers as zero."""

from collections.abc import Sequence

from fusile.ir.dtypes import BFLOAT16, FLOAT32
from fusile.targets.cpu.codegen.intrinsics import call_intrinsic
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel


class Avx512Bf16(Microkernel):
    name, needs, types = "avx512_bf16", ("avx512bf16", "avx512vl"), (BFLOAT16, FLOAT32)

    @property
    def pace(self) -> float:
        """The Xeons that have AMX are reported to run it at half the rate of float32, element for element."""
        return 4 if self.isa.has("amx-bf16") else 1

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)], size = steps, self.isa.vector_bytes
        instruction = f"x86.avx512bf16.dpbf16ps.{8 * size}"
        return call_intrinsic(instruction, FLOAT32, size, total, a.bitcast(BFLOAT16), b.bitcast(BFLOAT16))

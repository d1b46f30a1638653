"""Arm's dot product of four signed bytes with four, `sdot`."""

from collections.abc import Sequence

from fusile.ir.dtypes import INT8, INT32, UINT8
from fusile.targets.cpu.codegen.intrinsics import call_intrinsic
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel


class NeonDot(Microkernel):
    name, needs, types = "neon_dot", ("dotprod",), (UINT8, INT32)
    centre, unroll = 128, 1

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)] = steps
        signed = a.bitcast(INT8) ^ -self.centre
        return call_intrinsic("aarch64.neon.sdot.v4i32.v16i8", INT32, 16, total, signed, b.bitcast(INT8))

"""x86's sums of pairs of products, in the registers of SSSE3, AVX2 or AVX-512."""

from collections.abc import Sequence
from functools import reduce

from fusile.ir.dtypes import INT8, INT16, INT32, UINT8
from fusile.targets.cpu.codegen.intrinsics import call_intrinsic
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel

_OF_BYTES = {16: "x86.ssse3.pmadd.ub.sw.128", 32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}
_OF_HALVES = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}


def _register_bytes(isa: Isa) -> int:
    return min(isa.vector_bytes, 64 if isa.has("avx512bw") else 32 if isa.has("avx2") else 16)


class BytePairs(Microkernel):
    """The products of a chain meet in 16 bits: those of the words' low halves, and those of their high halves.

    The weights must be packed so that both sums fit.
    """

    name, needs, types = "byte_pairs", ("ssse3",), (UINT8, INT32)
    saturates, row_share, pace = True, 2, 1.7

    @property
    def unroll(self) -> int:
        return self.chain

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        return total + self.widened(reduce(Value.__add__, (self.halves(a, b) for a, b in steps)))

    def halves(self, a: Value, b: Value) -> Value:
        """For each word, the sums of the products of its two halves, as int16."""
        size = _register_bytes(self.isa)
        return call_intrinsic(_OF_BYTES[size], INT16, size, a.bitcast(UINT8), b.bitcast(INT8))

    def widened(self, halves: Value) -> Value:
        size = _register_bytes(self.isa)
        return call_intrinsic(_OF_HALVES[size], INT32, size, halves, halves.like(1).splat(halves.lanes))


class HalfPairs(Microkernel):
    name, needs, types = "half_pairs", ("ssse3",), (INT16, INT32)
    unroll, pace = 1, 1.1

    def add(self, total: Value, steps: Sequence[tuple[Value, Value]]) -> Value:
        [(a, b)], size = steps, _register_bytes(self.isa)
        return total + call_intrinsic(_OF_HALVES[size], INT32, size, a.bitcast(INT16), b.bitcast(INT16))

"""Which microkernels a processor offers."""

from functools import cache

from fusile.ir.dtypes import DType
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.avx512_bf16 import Avx512Bf16
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.microkernels.neon_dot import NeonDot
from fusile.targets.cpu.microkernels.neon_matrix import NeonBf16, NeonI8mm
from fusile.targets.cpu.microkernels.portable import MultiplyAdd, WidenedBytes
from fusile.targets.cpu.microkernels.ssse3 import BytePairs, HalfPairs
from fusile.targets.cpu.microkernels.vnni import Avx512Vnni, AvxVnni

# Of those for the same types, the best comes first.
KINDS: dict[str, type[Microkernel]] = {
    kind.name: kind
    for kind in (
        *(MultiplyAdd, Avx512Bf16, NeonBf16),
        *(Avx512Vnni, AvxVnni, BytePairs, NeonI8mm, NeonDot, WidenedBytes, HalfPairs),
    )
}


@cache
def microkernels_for(isa: Isa, dtype: DType, sums: DType) -> tuple[Microkernel, ...]:
    """The tiles of the best kind that multiplies `dtype` into `sums`, if there is one."""
    types = None if dtype == sums else (dtype, sums)
    kinds = [kind for kind in KINDS.values() if kind.types == types and all(map(isa.has, kind.needs))]
    return tuple(kinds[0].tiles(isa, dtype)) if kinds else ()

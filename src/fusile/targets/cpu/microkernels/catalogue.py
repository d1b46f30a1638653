"""Which microkernels a processor offers."""

from functools import cache

from fusile.ir.dtypes import INT32, UINT8, DType
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.avx512_bf16 import Avx512Bf16
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.microkernels.neon_dot import NeonDot
from fusile.targets.cpu.microkernels.neon_matrix import NeonBf16, NeonI8mm
from fusile.targets.cpu.microkernels.portable import MultiplyAdd, WidenedBytes
from fusile.targets.cpu.microkernels.ssse3 import BytePairs, HalfPairs
from fusile.targets.cpu.microkernels.vnni import Avx512Vnni, AvxVnni

_BLOCK_TILES = {16: (4, 2), 32: (4, 3)}  # by the number of registers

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


@cache
def block_microkernel(isa: Isa) -> Microkernel | None:
    """For bytes whose sums are scaled after each block: a tile that leaves registers for the scales.

    It must keep a column in each lane, and be faster than floats.
    """
    kinds = (kind for kind in KINDS.values() if kind.types == (UINT8, INT32) and kind.add is not Microkernel.add)
    micro = next(kind for kind in kinds if all(map(isa.has, kind.needs)))(isa, UINT8, *_BLOCK_TILES[isa.registers])
    return micro if micro.pace < micro.per_word else None

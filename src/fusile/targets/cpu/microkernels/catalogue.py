"""Which microkernels a processor offers."""

from functools import cache

from fusile.ir.dtypes import INT32, UINT8, DType
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.amx import AmxBf16, AmxInt8
from fusile.targets.cpu.microkernels.avx512_bf16 import Avx512Bf16
from fusile.targets.cpu.microkernels.crossed import CrossedSums
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.microkernels.neon_dot import NeonDot
from fusile.targets.cpu.microkernels.neon_matrix import NeonBf16, NeonI8mm
from fusile.targets.cpu.microkernels.portable import MultiplyAdd, WidenedBytes
from fusile.targets.cpu.microkernels.ssse3 import BytePairs, HalfPairs
from fusile.targets.cpu.microkernels.vnni import Avx512Vnni, AvxVnni

_BLOCK_TILES = {16: (4, 2), 32: (4, 3)}  # by the number of registers

# Of those for the same types, the best comes first.
_IN_VECTORS = (
    *(MultiplyAdd, Avx512Bf16, NeonBf16),
    *(Avx512Vnni, AvxVnni, BytePairs, NeonI8mm, NeonDot, WidenedBytes, HalfPairs),
)
_IN_MATRIX_UNITS = AmxBf16, AmxInt8
KINDS: dict[str, type[Microkernel]] = {kind.name: kind for kind in (*_IN_VECTORS, *_IN_MATRIX_UNITS, CrossedSums)}


def microkernels_for(isa: Isa, dtype: DType, sums: DType) -> tuple[Microkernel, ...]:
    """The tiles of the best kind that multiplies `dtype` into `sums` in vector registers, if there is one."""
    return _tiles_of_best(_IN_VECTORS, isa, dtype, sums)


def matrix_units_for(isa: Isa, dtype: DType, sums: DType) -> tuple[Microkernel, ...]:
    """Likewise, of those that have registers of their own."""
    return _tiles_of_best(_IN_MATRIX_UNITS, isa, dtype, sums)


@cache
def _tiles_of_best(
    kinds: tuple[type[Microkernel], ...], isa: Isa, dtype: DType, sums: DType
) -> tuple[Microkernel, ...]:
    types = None if dtype == sums else (dtype, sums)
    offered = [kind for kind in kinds if kind.types == types and all(map(isa.has, kind.needs))]
    return tuple(offered[0].tiles(isa, dtype)) if offered else ()


@cache
def block_microkernel(isa: Isa) -> Microkernel | None:
    """For bytes whose sums are scaled after each block: a tile that leaves registers for the scales.

    It must keep a column in each lane, and be faster than floats.
    """
    kinds = (kind for kind in _IN_VECTORS if kind.types == (UINT8, INT32) and kind.add is not Microkernel.add)
    micro = next(kind for kind in kinds if all(map(isa.has, kind.needs)))(isa, UINT8, *_BLOCK_TILES[isa.registers])
    return micro if micro.pace < micro.per_word else None

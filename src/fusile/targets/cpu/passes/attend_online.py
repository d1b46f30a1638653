"""Choosing the attention that gets an online softmax. The rest runs in strips: see `fuse_attention`."""

from collections.abc import Collection

from fusile.ir.dims import at_most, typical
from fusile.ir.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from fusile.ir.module import Instruction, Module
from fusile.targets.common.find_attention import find_attention
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.kernels.writing import has_kernel
from fusile.targets.cpu.microkernels.catalogue import matrix_units_for, microkernels_for
from fusile.targets.cpu.passes.pack_weights import holds_bfloat16

_FEW_KEYS = 256  # attention is then a small part of a transformer's work, but not of its error in bfloat16


def attend_online(module: Module, isa: Isa, narrow: DType | None = None) -> None:
    multiplies_pairs = bool(microkernels_for(isa, BFLOAT16, FLOAT32) or matrix_units_for(isa, BFLOAT16, FLOAT32))

    def suits(scoring: Instruction, softmax: Collection[Instruction]) -> bool:
        """Queries are the lanes, so a decoder's single one would waste most. And the kernel multiplies in float32."""
        (queries, keys), lanes = scoring.dims[-2:], isa.lanes(FLOAT32)
        in_pairs = (narrow is not None and narrow == BFLOAT16) or all(map(holds_bfloat16, scoring.inputs))
        return (
            ((queries == keys and typical(queries) >= lanes) or at_most(2 * lanes, queries))
            and all(at.dtype in (FLOAT32, BOOL) for at in (scoring, *softmax))
            and not (in_pairs and multiplies_pairs and typical(keys) > _FEW_KEYS)
        )

    find_attention(module, has_kernel, suits)

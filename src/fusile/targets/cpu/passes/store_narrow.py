"""Storing in bfloat16 what products read in that type."""

from fusile.ir.dtypes import BFLOAT16, FLOAT32
from fusile.ir.module import Instruction, Module
from fusile.ops.pointwise import Convert, Layout
from fusile.ops.views import Slice
from fusile.passes.quantize.lower_precision import narrow_at_the_source, only_chooses
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.ops.flush import FlushToBfloat16
from fusile.targets.cpu.ops.packed import Blocked, PackedConvolution


def _commutes(x: Instruction) -> bool:
    """What else is cut from a tensor, such as keys beside the queries, is rounded only as it is packed."""
    return (only_chooses(x) and not isinstance(x.op, Slice)) or (isinstance(x.op, Layout) and len(x.readers) == 1)


@rule(Convert)
def _flush(at: Instruction) -> Instruction | None:
    return FlushToBfloat16()(*at.inputs) if (at.inputs[0].dtype, at.dtype) == (FLOAT32, BFLOAT16) else None


def store_narrow(module: Module, flushes: bool = False) -> None:
    """Moves the conversions that `pack_weights` has made to where the values are computed.

    A residual reads an image as it is stored, but rows in float32, since a transformer's errors add up there.
    With `flushes`, the conversions may take subnormal numbers as zero, as the products do.
    """
    made = [at for at in module if isinstance(at.op, Blocked) and at.inputs[0].op == Convert(BFLOAT16)]
    if made:
        images = {at.inputs[0] for at in made if isinstance(at.op, PackedConvolution)}
        own = {at for at in module if isinstance(at.op, Convert)} - images
        narrow_at_the_source(module, BFLOAT16, own, _commutes)
        if flushes:
            rewrite(module, [_flush])

"""Rules for padding that is spelled out, as it is wherever a framework pads one side more than the other."""

from dataclasses import replace

from fusile.ir.module import Instruction
from fusile.ops.indexing import Concat
from fusile.ops.window import Convolution
from fusile.passes.rewriting import constant_data, rule


def _is_zero(x: Instruction) -> bool:
    return (data := constant_data(x)) is not None and not data.any()


@rule(Convolution)
def absorb_padding(at: Instruction) -> Instruction | None:
    """Zeros at the ends of a spatial axis become the convolution's own padding."""
    match at:
        case Instruction(Convolution() as op, [Instruction(Concat(axis), parts) as joined, weights]) if axis >= 2:
            kept = [place for place, part in enumerate(parts) if not _is_zero(part)]
            if len(kept) != 1 or len(joined.readers) > 1:
                return None
            [place], pads = kept, list(op.pads)
            pads[axis - 2] += sum(part.dims[axis] for part in parts[:place])
            pads[axis - 2 + len(pads) // 2] += sum(part.dims[axis] for part in parts[place + 1 :])
            return replace(op, pads=tuple(pads))(parts[place], weights)
    return None


PADDING_RULES = (absorb_padding,)

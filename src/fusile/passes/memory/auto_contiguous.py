"""Making layouts standard, as the safe start for lowering."""

from fusile.ir.module import Instruction, Module
from fusile.ops.pointwise import Contiguous, Copy
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.runner import takes_module


@takes_module
def auto_contiguous(module: Module) -> None:
    """Copies each value that is not standard, for all of its readers but views and copies.

    A value counts by its layout before the pass. So each reader is fenced by copies on both sides, and
    `eliminate_contiguous` can decide on them one at a time.
    """
    forget_sharing(module)
    fences = [(at, readers) for at in module if not at.shape.standard and (readers := _computing_readers(at))]
    for at, readers in reversed(fences):
        copy = module.insert(Contiguous()(at), before=module.after(at), origins=at.origins)
        for reader in readers:
            module.set_inputs(reader, [copy if operand is at else operand for operand in reader.inputs])


def _computing_readers(at: Instruction) -> list[Instruction]:
    return [reader for reader in at.readers if reader.viewed is not at and not isinstance(reader.op, Copy)]

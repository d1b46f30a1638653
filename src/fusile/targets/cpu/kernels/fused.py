"""Writing the kernel of any operator, fused or not."""

from collections.abc import Sequence

from fusile.ir.module import ancestors
from fusile.ir.op import Op
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.chains import write_chain
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel, writer_for


def write_any(k: Kernel, op: Op, *tensors: Tensor) -> None:
    """The results come first, and then the operands."""
    if isinstance(op, Anchor | Pointwise | Reduce):
        op = Fused.of(op, (x.shape for x in tensors[1:]))
    writer_for(op)(k, op, *tensors)


@kernel(Fused)
def fused(k: Kernel, op: Fused, *given: Tensor) -> None:
    if op.anchor is None:
        write_chain(k, op, given)
        return
    epilogue, operands = anchored(op, given[0], given[1:])
    writer_for(op.anchor.op)(k, op.anchor.op, epilogue, *operands)


def anchored(op: Fused, result: Tensor, operands: Sequence[Tensor]) -> tuple[Epilogue, list[Tensor]]:
    """What the anchor's kernel takes."""
    tensors, anchor, [last] = dict(zip(op.body.parameters.values(), operands, strict=True)), op.anchor, op.body.results
    assert anchor
    read = [at for at in ancestors(last, stop=lambda at: at is anchor) if at in tensors]
    epilogue = Epilogue(anchor, last, read, [result, *(tensors[at].broadcast_to(result.dims) for at in read)])
    return epilogue, [tensors[at] for at in anchor.inputs]

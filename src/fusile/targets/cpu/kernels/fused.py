"""Writing the kernel of any operator, fused or not."""

from fusile.ir.module import Module, ancestors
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


def write_any(k: Kernel, op: Op, result: Tensor, *operands: Tensor) -> None:
    if isinstance(op, Anchor | Pointwise | Reduce):
        body = Module()
        body.add_instruction(op, *(body.add_parameter(f"p{index}", x.shape) for index, x in enumerate(operands)))
        op = Fused(body)
    writer_for(op)(k, op, result, *operands)


@kernel(Fused)
def fused(k: Kernel, op: Fused, result: Tensor, *operands: Tensor) -> None:
    if (anchor := op.anchor) is None:
        write_chain(k, op.body, result, operands)
        return
    tensors = dict(zip(op.body.parameters.values(), operands, strict=True))
    [last] = op.body.results
    read = [at for at in ancestors(last, stop=lambda at: at is anchor) if at in tensors]
    epilogue = Epilogue(anchor, last, read, [result, *(tensors[at].broadcast_to(result.dims) for at in read)])
    writer_for(anchor.op)(k, anchor.op, epilogue, *(tensors[at] for at in anchor.inputs))

"""From a lowered instruction to its kernel."""

from dataclasses import dataclass
from functools import lru_cache

from fusile.ir.dims import Size
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor
from fusile.ops.memory import unwrapped
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce
from fusile.ops.window import Convolution
from fusile.targets.cpu.codegen.function import Code
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.memory import NATIVE_TYPES
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.chains import write_chain
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from fusile.targets.cpu.kernels.registry import writer_for
from fusile.targets.cpu.pack_weights import is_depthwise


@dataclass(frozen=True)
class CompiledKernel:
    code: Code
    tasks: Size
    scratch_bytes: Size
    sizes: tuple[Size, ...]  # the arguments after the tensors


def has_kernel(at: Instruction) -> bool:
    op = unwrapped(at.op)
    if any(type(shape) is not Shape or shape.dtype not in NATIVE_TYPES for shape in (at.shape, *at.input_shapes)):
        return False
    if isinstance(op, Convolution):
        return is_depthwise(at)
    return isinstance(op, Fused | Reduce) or type(op) in EMITTERS or writer_for(op) is not None


@lru_cache(maxsize=1024)
def write_kernel(op: Op, result: Shape, operands: tuple[Shape, ...], isa: Isa) -> CompiledKernel:
    """Equal layers share one kernel, since weights are passed by address."""
    k = Kernel(isa, [result, *operands])
    if isinstance(op, Fused | Anchor | Pointwise | Reduce):
        _write_fused(k, op if isinstance(op, Fused) else _alone(op, operands), *k.tensors)
    else:
        write = writer_for(op)
        assert write
        write(k, op, *k.tensors)
    return CompiledKernel(k.code(), k.tasks, k.scratch_bytes, tuple(k.sizes))


def _alone(op: Op, operands: tuple[Shape, ...]) -> Fused:
    body = Module()
    body.add_instruction(op, *(body.add_parameter(f"p{index}", shape) for index, shape in enumerate(operands)))
    return Fused(body)


def _write_fused(k: Kernel, op: Fused, result: Tensor, *operands: Tensor) -> None:
    if (anchor := op.anchor) is None:
        write_chain(k, op.body, result, operands)
        return
    tensors = dict(zip(op.body.parameters.values(), operands, strict=True))
    [last] = op.body.results
    read = [at for at in ancestors(last, stop=lambda at: at is anchor) if at in tensors]
    epilogue = Epilogue(anchor, last, read, [result, *(tensors[at].broadcast_to(result.dims) for at in read)])
    write = writer_for(anchor.op)
    assert write
    write(k, anchor.op, epilogue, *(tensors[at] for at in anchor.inputs))

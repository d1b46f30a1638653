"""From a lowered instruction to its kernel."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import lru_cache

from fusile.ir.dims import Size
from fusile.ir.dtypes import BOOL, working_type
from fusile.ir.module import Instruction
from fusile.ir.op import Op
from fusile.ir.shape import Shape, TupleShape
from fusile.ops.conversions import BitCast
from fusile.ops.memory import unwrapped
from fusile.ops.reduce import Reduce
from fusile.ops.window import Convolution
from fusile.targets.cpu import kernels
from fusile.targets.cpu.codegen.function import Code, Template
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.kernels.fused import write_any
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from fusile.targets.cpu.kernels.registry import has_writer
from fusile.targets.cpu.ops.packed import is_depthwise, narrow_filters

for _family in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"{kernels.__name__}.{_family.name}")


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    code: Code
    tasks: Size
    scratch_bytes: Size
    sizes: tuple[Size, ...]  # the arguments after the tensors
    argument_count: int
    template: Template  # of the code
    numbers: tuple[int, ...]  # in its gaps


def has_kernel(at: Instruction) -> bool:
    op = unwrapped(at.op)
    if any(
        type(shape) is not Shape or shape.dtype not in NATIVE_TYPES for shape in (*at.result_shapes, *at.input_shapes)
    ):
        return False
    if isinstance(op, BitCast):  # registers hold booleans and 16-bit floats in other forms
        return all(BOOL != dtype == working_type(dtype) for dtype in (at.dtype, at.inputs[0].dtype))
    if isinstance(op, Convolution):
        return is_depthwise(at) or narrow_filters(at) > 0
    return isinstance(op, Reduce) or type(op) in EMITTERS or has_writer(op)


@lru_cache(maxsize=1024)
def write_kernel(op: Op, result: Shape, operands: tuple[Shape, ...], isa: Isa) -> CompiledKernel:
    """Equal layers share one kernel, since weights are passed by address. It takes the results first."""
    k = Kernel(isa, [*(result.parts if isinstance(result, TupleShape) else [result]), *operands])
    write_any(k, op, *k.tensors)
    template, numbers = k.template()
    code = template.filled(numbers)
    return CompiledKernel(code, k.tasks, k.scratch_bytes, tuple(k.sizes), k.argument_count, template, numbers)

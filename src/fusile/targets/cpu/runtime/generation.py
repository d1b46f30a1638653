"""Writing and compiling the kernels of a lowered module, and giving its weights their places."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from fusile.ir.builtins import Literal, Place
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import Array
from fusile.ir.module import Instruction, Module
from fusile.ir.op import ControlOp
from fusile.ops.memory import operands_of, results_of, unwrapped
from fusile.passes.memory.aliases import Aliases
from fusile.runtime.blocks import MAPPED_TABLE_BYTES, aligned_bytes, return_freed_memory
from fusile.runtime.bodies import Body
from fusile.runtime.host_steps import needs_kernel
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import Library, object_code, with_callees
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.kernels.writing import has_kernel, write_kernel
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.pool import Pool
from fusile.targets.cpu.runtime.steps import Step

_LARGE_LITERAL = 1 << 25  # bytes
_RETURNED_EVERY = 1 << 23


def generate(
    module: Module, isa: Isa, pool: Pool, compile_body: Callable[[Module], Body], progress: Callable[[str], None]
) -> CpuExecutable:
    bodies = {id(body): compile_body(body) for at in module if isinstance(at.op, ControlOp) for body in at.op.modules}
    aliases, regions, steps, kernels = Aliases.of(module), dict[Instruction, int](), [], []

    def location(value: Instruction) -> tuple[int, Size]:
        root, offset = aliases.root[value], aliases.offset[value] * value.dtype.itemsize
        if isinstance(root.op, Place):
            offset, root = offset + root.op.start, root.inputs[0]
        return regions.setdefault(root, len(regions)), offset

    for at in filter(_is_native, module):
        operands = operands_of(at)
        kernel = write_kernel(unwrapped(at.op), at.shape, tuple(operand.shape for operand in operands), isa)
        tensors = tuple(map(location, (*results_of(at), *operands)))
        steps.append(Step(at, kernel.code.name, kernel.tasks, kernel.scratch_bytes, tensors, kernel.sizes))
        kernels.append(kernel.code)
    codes, objects = with_callees(kernels), {}
    for done, code in enumerate(codes):
        progress(f"generating code: {done} of {len(codes)} kernels")
        objects[code.name] = object_code(code, isa)
    _gather_literals([at for at in regions if isinstance(at.op, Literal) and not _stays(at.op.data)])
    return CpuExecutable(module, steps, regions, Library(objects) if objects else None, bodies, pool)


def is_host_step(at: Instruction) -> bool:
    return needs_kernel(at) and not _is_native(at)


def _is_native(at: Instruction) -> bool:
    return at.op.writes_into is not None and has_kernel(at)


def _stays(data: Array) -> bool:
    """A large table is read where it lies, since a copy would double it for a while.

    Only a huge one stays in a mapped file, which someone might overwrite.
    """
    in_memory = isinstance(data.base, np.ndarray) and data.base.flags.writeable
    large = data.nbytes >= (_LARGE_LITERAL if in_memory else MAPPED_TABLE_BYTES)
    return large and data.flags.c_contiguous and not data.ctypes.data % CACHE_LINE


def _gather_literals(literals: list[Instruction]) -> None:
    """Into one block, in the order of use: it can have huge pages, and prefetching runs on into the next layer."""
    starts = np.cumsum([0, *(-(-static(at.shape.bytes) // CACHE_LINE) * CACHE_LINE for at in literals)])
    block = aligned_bytes(int(starts[-1]))
    for at, (start, end) in zip(literals, pairwise(starts), strict=True):
        if start // _RETURNED_EVERY != end // _RETURNED_EVERY:
            return_freed_memory()
        home = at.shape.view(block, start)
        home[...] = at.op.evaluate()
        at.op = Literal(home)

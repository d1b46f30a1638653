"""Writing and compiling the kernels of a lowered module, and giving its weights their places."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import static
from fusile.ir.dtypes import Array
from fusile.ir.module import Instruction, Module
from fusile.ops.memory import operands_of, unwrapped
from fusile.progress import report
from fusile.runtime.blocks import MAPPED_TABLE_BYTES, aligned_bytes, return_freed_memory
from fusile.runtime.bodies import Body, hosted_bodies
from fusile.runtime.schedule import Launch, Schedule
from fusile.targets.common.control_flow import is_plain_control
from fusile.targets.common.scheduling import Scheduler
from fusile.targets.cpu.codegen.function import Code
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import Library, compile_all, with_callees
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.kernels.writing import CompiledKernel, has_kernel, write_kernel
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.sequencing import sequence
from fusile.targets.cpu.runtime.sharing import Sharing
from fusile.targets.cpu.runtime.workspace import Image, Threads

_LARGE_LITERAL = 1 << 25  # bytes
_RETURNED_EVERY = 1 << 23


def has_launch(at: Instruction) -> bool:
    return at.op.writes_into is not None and has_kernel(at)


SCHEDULER = Scheduler(has_launch, is_plain_control, inspects=True)


def write_code(schedule: Schedule, isa: Isa) -> tuple[Image, list[Code]]:
    kernels, shared = list[Code](), Sharing()

    def kernel_of(step: Launch) -> CompiledKernel:
        report(f"writing kernel {len(kernels) + 1}")
        at = step.instruction
        kernel = shared(write_kernel(unwrapped(at.op), at.shape, tuple(x.shape for x in operands_of(at)), isa))
        kernels.append(kernel.code)
        return kernel

    image, own = sequence(schedule, kernel_of, isa)
    return image, with_callees([*kernels, *own])


def generate(module: Module, isa: Isa, threads: Threads, outer: Sequence[str] = ()) -> CpuExecutable:
    schedule = SCHEDULER.schedule(module, outer)
    image, codes = write_code(schedule, isa)
    objects = compile_all(codes, isa, threads.seats)
    _gather_literals([at for at, _ in schedule.literals if not _stays(at.op.evaluate())])
    bodies = {id(body): Body(generate(body, isa, threads, known)) for body, known in hosted_bodies(schedule)}
    return CpuExecutable(schedule, image, Library(objects), bodies, threads)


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

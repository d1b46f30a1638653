"""A lowered module as a schedule of native runs and host steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from fusile.ir.builtins import Buffer, Element, Literal, Parameter, Place, Return
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import check_guards
from fusile.ir.module import Instruction, Module
from fusile.ir.op import ControlOp
from fusile.ops.cache import Append
from fusile.ops.custom import Custom
from fusile.ops.memory import Lowered, unwrapped
from fusile.ops.sizes import Inspection
from fusile.passes.aliases import Aliases
from fusile.runtime.blocks import aligned_bytes
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Launch
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import Library, object_code, with_callees
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.compiler import has_kernel, write_kernel
from fusile.targets.cpu.launcher import Binding, footprint
from fusile.targets.cpu.pool import Pool
from fusile.targets.cpu.shortcut import plain_schedule
from fusile.targets.cpu.steps import NativeRun, Step
from fusile.targets.cpu.workspace import Workspace

_HUGE_LITERAL = 1 << 30  # bytes


class CpuExecutable:
    """A region is a piece of memory whose address the frame holds: an input, a literal, an arena, an output, or the
    result of a host step."""

    def __init__(
        self,
        module: Module,
        steps: Sequence[Step],
        regions: Mapping[Instruction, int],
        library: Library | None,
        bodies: Mapping[int, Body],  # by the identity of their modules
        pool: Pool,
    ) -> None:
        self.module, self.steps, self.regions, self.library, self.bodies = module, steps, regions, library, bodies
        self.pool, self.aliases = pool, Aliases.of(module)
        self.late = frozenset(dim.symbol for at in module for dim in at.op.binds)
        """The symbols that get their values during a call."""
        self.footprint = footprint(module, self.late)
        self.schedule = list(self._schedule({step.instruction: step for step in steps}))
        self.idle: list[Workspace] = []
        self.donated = [index for index, at in enumerate(module.parameters.values()) if _may_be_shared(at)]
        # The general way runs a failed call again, which an overwritten input would spoil.
        self.plain = None if self.donated else plain_schedule(module, self.schedule, regions, self.aliases.root, pool)

    def _schedule(self, steps: Mapping[Instruction, Step]) -> Iterator[NativeRun | Instruction]:
        """Buffers are set up before the run of kernels that they stand in, so as not to split it."""
        acting = [
            at for at in self.module if not at.viewed and not isinstance(at.op, Parameter | Literal | Place | Return)
        ]
        for native, group in groupby(acting, key=lambda at: at in steps or isinstance(at.op, Buffer)):
            members = list(group)
            yield from (at for at in members if at not in steps)
            if native and (run := [steps[at] for at in members if at in steps]):
                assert self.library
                yield NativeRun(run, [self.library.address(step.kernel) for step in run])

    @property
    def host_steps(self) -> list[str]:
        own = filter(is_host_step, self.module)
        inner = (step for body in self.bodies.values() for step in body.executable.host_steps)
        return list(dict.fromkeys([*(at.describe() for at in own), *inner]))

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        return Binding(self, sizes, check_guards(self.module.guards, sizes))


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
        operands = at.inputs[:-1] if isinstance(at.op, Lowered) else at.inputs
        kernel = write_kernel(unwrapped(at.op), at.shape, tuple(operand.shape for operand in operands), isa)
        tensors = tuple(map(location, (at, *operands)))
        steps.append(Step(at, kernel.code.name, kernel.tasks, kernel.scratch_bytes, tensors, kernel.sizes))
        kernels.append(kernel.code)
    codes, objects = with_callees(kernels), {}
    for done, code in enumerate(codes):
        progress(f"generating code: {done} of {len(codes)} kernels")
        objects[code.name] = object_code(code, isa)
    _gather_literals([at for at in regions if isinstance(at.op, Literal) and not _stays(at.op.data)])
    return CpuExecutable(module, steps, regions, Library(objects) if objects else None, bodies, pool)


def is_host_step(at: Instruction) -> bool:
    """Control flow, reading a size and the user's own operators leave nothing for a kernel to do."""
    exempt = Parameter | Literal | Place | Return | Buffer | Element | Inspection | ControlOp | Custom
    return not (at.viewed or _is_native(at) or isinstance(unwrapped(at.op), exempt))


def _is_native(at: Instruction) -> bool:
    return at.op.writes_into is not None and has_kernel(at)


def _stays(data: Array) -> bool:
    """A huge table is read where it lies. If that is a mapped file, only the rows in use take memory."""
    return data.nbytes >= _HUGE_LITERAL and data.flags.c_contiguous and not data.ctypes.data % CACHE_LINE


def _may_be_shared(parameter: Instruction) -> bool:
    """Whether a caller's array is overwritten. A stream's cache is its own, and needs no check."""
    donated = isinstance(parameter.op, Parameter) and parameter.op.donated and parameter.shape.is_numeric
    return donated and not any(isinstance(reader.op, Append) for reader in parameter.readers)


def _gather_literals(literals: list[Instruction]) -> None:
    """Into one block, in the order of use: it can have huge pages, and prefetching runs on into the next layer."""
    starts = np.cumsum([0, *(-(-static(at.shape.bytes) // CACHE_LINE) * CACHE_LINE for at in literals)])
    block = aligned_bytes(int(starts[-1]))
    for at, start in zip(literals, starts, strict=False):
        home = at.shape.view(block, start)
        home[...] = at.op.evaluate()
        at.op = Literal(home)

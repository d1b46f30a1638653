"""A lowered module as a schedule of native runs and host steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from fusile.ir.builtins import Buffer, Literal, Parameter, Place, Return
from fusile.ir.evaluate import check_guards
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction, Module
from fusile.ops.cache import Append
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Launch
from fusile.runtime.host_steps import host_steps_of
from fusile.targets.cpu.codegen.jit import Library
from fusile.targets.cpu.runtime.launcher import Binding, footprint
from fusile.targets.cpu.runtime.pool import Pool
from fusile.targets.cpu.runtime.shortcut import plain_schedule
from fusile.targets.cpu.runtime.steps import NativeRun, Step
from fusile.targets.cpu.runtime.workspace import Workspace

if TYPE_CHECKING:
    from fusile.passes.memory.aliases import Aliases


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
        self.pool = pool
        self.late = frozenset(dim.symbol for at in module for dim in at.op.binds)
        """The symbols that get their values during a call."""
        self.footprint = footprint(module, self.late)
        self.schedule = list(self._schedule({step.instruction: step for step in steps}))
        self.idle: list[Workspace] = []
        self.donated = [index for index, at in enumerate(module.parameters.values()) if _may_be_shared(at)]
        # The general way runs a failed call again, which an overwritten input would spoil.
        self.plain = None if self.donated else plain_schedule(module, self.schedule, regions, pool)

    @cached_property
    def aliases(self) -> Aliases:
        """Only a call that cannot take the shortcut needs them."""
        from fusile.passes.memory.aliases import Aliases

        return Aliases.of(self.module)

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
        return host_steps_of(self.module, {step.instruction for step in self.steps}.__contains__, self.bodies.values())

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        return Binding(self, sizes, check_guards(self.module.guards, sizes))


def _may_be_shared(parameter: Instruction) -> bool:
    """Whether a caller's array is overwritten. A stream's cache is its own, and needs no check."""
    donated = isinstance(parameter.op, Parameter) and parameter.op.donated and parameter.shape.is_numeric
    return donated and not any(isinstance(reader.op, Append) for reader in parameter.readers)

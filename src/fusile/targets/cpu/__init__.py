"""The CPU target: generated vector kernels, run on a native thread pool.

The passes and the kernels are imported only to compile, which a start from saved code does not.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import loky

from fusile.ir.module import Module
from fusile.runtime.executable import Executable
from fusile.targets import Limits, Options, compile_module
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.native import CpuForm
from fusile.targets.cpu.runtime.workspace import Threads

if TYPE_CHECKING:
    from fusile.passes.runner import Pass
    from fusile.targets.cpu.planning.plans import Plan, Planner


class Target:
    intake = None

    def __init__(self, options: Options, isa: Isa | None = None, choose: Planner | None = None) -> None:
        self.options, self.isa, self._choose = options, isa or host_isa(), choose
        cores = loky.cpu_count()  # heeds affinity and a container's quota; more threads would only take turns
        self.threads = min(options.threads or cores, cores)
        self.native = CpuForm(self.isa, Threads(self.threads, cores))

    def _planner(self) -> Planner:
        from fusile.targets.cpu.planning.plans import likeliest
        from fusile.targets.cpu.planning.tuning import Tuner

        return Tuner(self._following, self.isa, self.threads) if self.options.tune else likeliest

    def _following(self, plan: Plan, module: Module) -> Executable:
        return compile_module(Target(Options(self.threads), self.isa, lambda at, plans: plan), module)

    def measure_limits(self) -> Limits:
        from fusile.targets.cpu.runtime.peaks import measure_limits

        return measure_limits(self.isa, self.threads)

    def passes(self) -> list[Pass]:
        from fusile.targets.cpu.passes.pipeline import cpu_passes

        return cpu_passes(self.options, self.isa, self.threads, self._choose or self._planner())

    def passes_for(self, module: Module) -> list[Pass]:
        from fusile.targets.cpu.passes.keep_buffers import has_own_buffers
        from fusile.targets.cpu.passes.pipeline import finishing_passes

        if has_own_buffers(module):
            return finishing_passes(self.options, self.isa, self.threads, self._choose or self._planner())
        return self.passes()

    def load(self, module: Module) -> CpuExecutable:
        from fusile.targets.cpu.runtime.generation import generate

        return generate(module, self.isa, self.native.crew)

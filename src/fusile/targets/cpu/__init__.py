"""The CPU target: generated vector kernels, run on a native thread pool.

The passes and the kernels are imported only to compile, which a start from saved code does not.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import loky

from fusile.ir.module import Module
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Executable
from fusile.targets import Limits, Options, compile_module
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.native import CpuForm
from fusile.targets.cpu.runtime.pool import Pool

if TYPE_CHECKING:
    from fusile.passes.runner import Pass
    from fusile.targets.cpu.planning.plans import Plan, Planner


class Target:
    intake = None

    def __init__(
        self, options: Options, isa: Isa | None = None, pool: Pool | None = None, choose: Planner | None = None
    ) -> None:
        self.options, self.isa = options, isa or host_isa()
        cores = loky.cpu_count()  # heeds affinity and a container's quota; more threads would only take turns
        self.threads = pool.threads if pool else min(options.threads or cores, cores)
        self._pool = cache(lambda threads=self.threads: pool or Pool(threads))
        self.native = CpuForm(self.isa, self.threads, self._pool)
        self._choose = choose

    @property
    def pool(self) -> Pool:
        """Made at first use, by when a saved file may have supplied its code."""
        return self._pool()

    def _planner(self) -> Planner:
        from fusile.targets.cpu.planning.plans import likeliest
        from fusile.targets.cpu.planning.tuning import Tuner

        return Tuner(self._following, self.isa, self.threads, self.options.progress) if self.options.tune else likeliest

    def _following(self, plan: Plan, module: Module) -> Executable:
        return compile_module(Target(Options(), self.isa, self.pool, lambda at, plans: plan), module)

    def measure_limits(self) -> Limits:
        from fusile.targets.cpu.runtime.peaks import measure_limits

        return measure_limits(self.isa, self.pool.threads)

    def passes(self) -> list[Pass]:
        from fusile.targets.cpu.passes.pipeline import cpu_passes

        return cpu_passes(self.options, self.isa, self.threads, self._choose or self._planner())

    def load(self, module: Module) -> CpuExecutable:
        from fusile.targets.cpu.runtime.generation import generate

        inner = Target(replace(self.options, observe=None), self.isa, self.pool, self._choose)
        compile_body = partial(Body, compile_module=partial(compile_module, inner))
        return generate(module, self.isa, self.pool, compile_body, self.options.progress)

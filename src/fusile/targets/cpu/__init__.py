"""The CPU target: generated vector kernels, run on a native thread pool."""

from dataclasses import replace
from functools import cache, partial

import loky

from fusile import passes
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.passes.fold_quantization import fold_quantization
from fusile.passes.forget_buffers import forget_buffers
from fusile.passes.runner import Pass
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Executable
from fusile.targets import Limits, Options, compile_module
from fusile.targets.cpu.attention import fuse_attention
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.codegen.memory import NATIVE_TYPES
from fusile.targets.cpu.compiler import has_kernel
from fusile.targets.cpu.executable import CpuExecutable, generate
from fusile.targets.cpu.limits import measure_limits
from fusile.targets.cpu.native import CpuForm
from fusile.targets.cpu.pack_quantized import pack_quantized
from fusile.targets.cpu.pack_weights import pack_weights, widen_sums
from fusile.targets.cpu.planning import Plan, Planner, likeliest
from fusile.targets.cpu.pool import Pool
from fusile.targets.cpu.requantize import merge_scales, round_to_bytes, skip_unstored_bytes
from fusile.targets.cpu.tuning import Tuner


def _gets_buffer(at: Instruction) -> bool:
    """A concat needs no kernel of its own: `eliminate_concat` turns it into its parts'."""
    return has_kernel(at) or (isinstance(at.op, Concat) and at.dtype in NATIVE_TYPES)


MEMORY = passes.AllocationModel(has_kernel=_gets_buffer)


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
        self.choose = choose or (
            Tuner(self._following, self.isa, self.threads, options.progress) if options.tune else likeliest
        )

    @property
    def pool(self) -> Pool:
        """Made at first use, by when a saved file may have supplied its code."""
        return self._pool()

    def _following(self, plan: Plan, module: Module) -> Executable:
        return compile_module(Target(Options(), self.isa, self.pool, lambda at, plans: plan), module)

    def measure_limits(self) -> Limits:
        return measure_limits(self.isa, self.pool.threads)

    def passes(self) -> list[Pass]:
        return [
            forget_buffers,
            passes.specialize,
            widen_sums,
            fold_quantization,
            round_to_bytes,
            passes.rewrite_quantization,
            passes.simplify,
            *((*narrowing, widen_sums) if (narrowing := self.options.precision_passes()) else ()),
            merge_scales,
            passes.choose_layouts,
            partial(pack_quantized, isa=self.isa, threads=self.pool.threads, choose=self.choose),
            partial(pack_weights, isa=self.isa, threads=self.pool.threads, choose=self.choose),
            partial(passes.fuse, fusible=has_kernel),
            skip_unstored_bytes,
            fuse_attention,
            passes.auto_contiguous,
            partial(passes.lowering, model=MEMORY),
            passes.eliminate_contiguous,
            partial(passes.replace_allocate, model=MEMORY),
            passes.adjust_allocation,
            passes.eliminate_concat,
            passes.inplace,
            passes.plan_memory,
        ]

    def load(self, module: Module) -> CpuExecutable:
        inner = Target(replace(self.options, observe=None), self.isa, self.pool, self.choose)
        compile_body = partial(Body, compile_module=partial(compile_module, inner))
        return generate(module, self.isa, self.pool, compile_body, self.options.progress)

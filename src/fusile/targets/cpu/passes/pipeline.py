"""The passes of the CPU target, in order."""

from functools import partial

from fusile import passes
from fusile.passes.forget_buffers import forget_buffers
from fusile.passes.quantize.fold_quantization import fold_quantization
from fusile.passes.runner import Pass
from fusile.passes.simplify.project_early import project_early
from fusile.targets import Options
from fusile.targets.common.control_flow import is_plain_control
from fusile.targets.common.pipeline import FIRST_PASSES, gets_buffer, last_passes
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.kernels.writing import has_kernel
from fusile.targets.cpu.passes.attend_online import attend_online
from fusile.targets.cpu.passes.fuse_attention import fuse_attention
from fusile.targets.cpu.passes.fuse_depthwise import fuse_depthwise
from fusile.targets.cpu.passes.fuse_gathers import fuse_gathers
from fusile.targets.cpu.passes.fuse_scans import fuse_scans
from fusile.targets.cpu.passes.keep_buffers import compile_singly, copy_overwritten_inputs
from fusile.targets.cpu.passes.pack_experts import pack_experts
from fusile.targets.cpu.passes.pack_forests import pack_forests
from fusile.targets.cpu.passes.pack_quantized import pack_quantized
from fusile.targets.cpu.passes.pack_weights import pack_weights, widen_sums
from fusile.targets.cpu.passes.requantize import merge_scales, round_to_bytes, skip_unstored_bytes
from fusile.targets.cpu.passes.skip_float8 import skip_float8
from fusile.targets.cpu.passes.split_norms import split_norms
from fusile.targets.cpu.passes.store_narrow import store_narrow
from fusile.targets.cpu.planning.plans import Planner

MEMORY = passes.AllocationModel(has_kernel=gets_buffer(has_kernel, NATIVE_TYPES), controls=is_plain_control)


def _kernel_passes(options: Options, isa: Isa, threads: int, choose: Planner) -> list[Pass]:
    return [
        partial(pack_experts, isa=isa, threads=threads),
        widen_sums,
        fold_quantization,
        round_to_bytes,
        skip_float8,
        passes.rewrite_quantization,
        passes.simplify,
        project_early,
        passes.merge_products,
        merge_scales,
        partial(pack_forests, isa=isa, threads=threads),
        passes.choose_layouts,
        split_norms,
        partial(attend_online, isa=isa, narrow=options.narrow_type),
        partial(pack_quantized, isa=isa, threads=threads, choose=choose),
        partial(pack_weights, isa=isa, threads=threads, choose=choose, narrow=options.narrow_type),
        partial(store_narrow, flushes=options.precision == "bf16" and isa.has("avx512bf16")),
        partial(passes.fuse, fusible=has_kernel),
        skip_unstored_bytes,
        fuse_attention,
        partial(fuse_depthwise, isa=isa, threads=threads),
        fuse_gathers,
    ]


def cpu_passes(options: Options, isa: Isa, threads: int, choose: Planner) -> list[Pass]:
    return [
        *FIRST_PASSES,
        *_kernel_passes(options, isa, threads, choose),
        partial(fuse_scans, isa=isa, threads=threads, body_passes=_kernel_passes(options, isa, 1, choose)),
        *last_passes(MEMORY, lambda _: cpu_passes(options, isa, threads, choose)),
    ]


def finishing_passes(options: Options, isa: Isa, threads: int, choose: Planner) -> list[Pass]:
    """For a program that has its own buffers."""
    lowering = partial(passes.lowering, model=MEMORY)
    singly: list[Pass] = [
        forget_buffers,
        *_kernel_passes(options, isa, threads, choose),
        passes.auto_contiguous,
        lowering,
    ]
    singly += [passes.eliminate_contiguous, passes.adjust_allocation, passes.eliminate_concat]
    return [
        copy_overwritten_inputs,
        passes.adjust_allocation,
        partial(compile_singly, steps=singly),
        lowering,
        partial(passes.replace_allocate, model=MEMORY),
        passes.plan_memory,
    ]

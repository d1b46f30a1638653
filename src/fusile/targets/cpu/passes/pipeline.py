"""The passes of the CPU target, in order."""

from functools import partial

from fusile import passes
from fusile.ir.module import Instruction
from fusile.ops.indexing import Concat
from fusile.passes.forget_buffers import forget_buffers
from fusile.passes.quantize.fold_quantization import fold_quantization
from fusile.passes.runner import Pass
from fusile.targets import Options
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.kernels.writing import has_kernel
from fusile.targets.cpu.passes.fuse_attention import fuse_attention
from fusile.targets.cpu.passes.fuse_scans import fuse_scans
from fusile.targets.cpu.passes.pack_forests import pack_forests
from fusile.targets.cpu.passes.pack_quantized import pack_quantized
from fusile.targets.cpu.passes.pack_weights import pack_weights, widen_sums
from fusile.targets.cpu.passes.requantize import merge_scales, round_to_bytes, skip_unstored_bytes
from fusile.targets.cpu.passes.store_narrow import store_narrow
from fusile.targets.cpu.planning.plans import Planner


def _gets_buffer(at: Instruction) -> bool:
    """A concat needs no kernel of its own: `eliminate_concat` turns it into its parts'."""
    return has_kernel(at) or (isinstance(at.op, Concat) and at.dtype in NATIVE_TYPES)


MEMORY = passes.AllocationModel(has_kernel=_gets_buffer)


def _kernel_passes(options: Options, isa: Isa, threads: int, choose: Planner) -> list[Pass]:
    return [
        widen_sums,
        fold_quantization,
        round_to_bytes,
        passes.rewrite_quantization,
        passes.simplify,
        passes.merge_products,
        merge_scales,
        partial(pack_forests, isa=isa, threads=threads),
        passes.choose_layouts,
        partial(pack_quantized, isa=isa, threads=threads, choose=choose),
        partial(pack_weights, isa=isa, threads=threads, choose=choose, narrow=options.narrow_type),
        store_narrow,
        partial(passes.fuse, fusible=has_kernel),
        skip_unstored_bytes,
        fuse_attention,
    ]


def cpu_passes(options: Options, isa: Isa, threads: int, choose: Planner) -> list[Pass]:
    return [
        forget_buffers,
        passes.specialize,
        *_kernel_passes(options, isa, threads, choose),
        partial(fuse_scans, isa=isa, threads=threads, body_passes=_kernel_passes(options, isa, 1, choose)),
        passes.auto_contiguous,
        partial(passes.lowering, model=MEMORY),
        passes.eliminate_contiguous,
        partial(passes.replace_allocate, model=MEMORY),
        passes.adjust_allocation,
        passes.eliminate_concat,
        passes.inplace,
        passes.plan_memory,
    ]

"""Transformations of a module, a pass to a file. A pass is a function that edits the module it is given."""

from fusile.passes import old_paths  # noqa: F401
from fusile.passes.fuse.choose_layouts import choose_layouts
from fusile.passes.fuse.grouping import fuse
from fusile.passes.memory.adjust_allocation import adjust_allocation
from fusile.passes.memory.allocation_model import AllocationModel
from fusile.passes.memory.auto_contiguous import auto_contiguous
from fusile.passes.memory.eliminate_concat import eliminate_concat
from fusile.passes.memory.eliminate_contiguous import eliminate_contiguous
from fusile.passes.memory.inplace import inplace
from fusile.passes.memory.lowering import lowering
from fusile.passes.memory.plan_memory import plan_memory
from fusile.passes.memory.replace_allocate import replace_allocate
from fusile.passes.quantize.lower_precision import lower_precision
from fusile.passes.quantize.rewrite_quantization import rewrite_quantization
from fusile.passes.runner import eliminate_dead_code, run_passes
from fusile.passes.simplify.canonicalize import simplify
from fusile.passes.simplify.fold_constants import fold_constants
from fusile.passes.simplify.merge_common import merge_common_subexpressions
from fusile.passes.simplify.merge_products import merge_products
from fusile.passes.simplify.specialize import specialize

__all__ = [
    "AllocationModel",
    "adjust_allocation",
    "auto_contiguous",
    "choose_layouts",
    "eliminate_concat",
    "eliminate_contiguous",
    "eliminate_dead_code",
    "fold_constants",
    "fuse",
    "inplace",
    "lower_precision",
    "lowering",
    "merge_common_subexpressions",
    "merge_products",
    "plan_memory",
    "replace_allocate",
    "rewrite_quantization",
    "run_passes",
    "simplify",
    "specialize",
]

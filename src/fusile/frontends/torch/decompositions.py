"""How far PyTorch takes a graph apart: to Core ATen, but never an operator that has an importer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._export.utils import _is_cia_op, _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from fusile.frontends.torch import importer  # noqa: F401 (loading it fills IMPORTERS)
from fusile.frontends.torch.registry import IMPORTERS
from fusile.frontends.torch.site import is_random
from fusile.frontends.torch.spelled_out import SPELLED_OUT

# PyTorch can take these apart too, although its table for Core ATen leaves them out.
_FURTHER = """
    _native_batch_norm_legit_functional _batch_norm_with_update_functional dist nansum _euclidean_dist im2col
    max_unpool2d tril_indices triu_indices
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Random operators stay whole too, so that a seed gives the numbers that it gives in eager mode."""
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER.split()])
    table = {**_core_aten_decompositions_post_autograd(), **further, **SPELLED_OUT}
    return {op: function for op, function in table.items() if op not in IMPORTERS and not is_random(op)}


def kept_whole() -> AbstractContextManager[None]:
    """Attention, recurrent layers and the like are written in terms of other operators, and tracing would see those."""
    composites = filter(_is_cia_op, IMPORTERS)
    overriding: AbstractContextManager[None] = _override_composite_implicit_decomp(
        dict.fromkeys(composites, _special_op_to_preserve_cia)
    )
    return overriding

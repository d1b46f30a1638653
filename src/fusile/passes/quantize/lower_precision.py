"""Running products and convolutions on 16-bit floats.

Only what they read and write is narrowed. All other arithmetic stays float32, so norms, softmax, sums, masks and
coordinates keep their range; inside a fused kernel that costs no memory traffic.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from fusile.errors import FusileError
from fusile.ir.builtins import Literal, Parameter, Return
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, as_dtype
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.matmul import Contraction, MatMul
from fusile.ops.pointwise import Convert
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.ops.views import View
from fusile.ops.window import MaxPool
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.runner import takes_module
from fusile.passes.simplify.algebra_rules import drop_idle_convert
from fusile.passes.simplify.fold_constants import fold_constant
from fusile.passes.simplify.merge_common import merge_common_subexpressions

_MOST_STEPS = 255  # between a quantized weight and its zero point


@takes_module
def lower_precision(
    module: Module, dtype: DTypeLike = FLOAT16, chosen: Callable[[Instruction], bool] = lambda at: True
) -> None:
    """Narrows the float32 products and convolutions that are `chosen`. Inputs and outputs keep their types.

    It works best after `simplify`, which folds batch norms while the weights are still float32.
    """
    if (narrow := as_dtype(dtype)) not in (FLOAT16, BFLOAT16):
        raise FusileError(f"Precision can be lowered to float16 or bfloat16, not to {narrow}.")

    @rule(Contraction)
    def narrow_operands(at: Instruction) -> Instruction | None:
        if isinstance(at.op, DequantizingMatMul):  # its weights are made in the type of its left operand
            a, *weights = at.inputs
            fits = a.dtype == FLOAT32 and not _overflows(weights[1], narrow, _MOST_STEPS) and chosen(at)
            return Convert(FLOAT32)(at.op(Convert(narrow)(a), *weights)) if fits else None
        fits = can_narrow(at, narrow) and chosen(at)
        return Convert(FLOAT32)(at.op(*map(Convert(narrow), at.inputs))) if fits else None

    forget_sharing(module)
    own = {at for at in module if isinstance(at.op, Convert)}
    rewrite(module, [narrow_operands])
    narrow_at_the_source(module, narrow, own, only_chooses)


def can_narrow(at: Instruction, narrow: DType) -> bool:
    """Of a product or a convolution."""
    return not _is_outer_product(at) and all(x.dtype == FLOAT32 and not _overflows(x, narrow) for x in at.inputs)


def only_chooses(x: Instruction) -> bool:
    """Rounding commutes with operators that only choose among values."""
    return isinstance(x.op, View) or (isinstance(x.op, MaxPool | Concat) and len(x.readers) == 1)


def narrow_at_the_source(
    module: Module, narrow: DType, own: set[Instruction], commutes: Callable[[Instruction], bool]
) -> None:
    """Moves conversions to `narrow` up, and stores only their results. The model's `own` bind no other reader."""

    @rule(Convert)
    def move_up(at: Instruction) -> Instruction | None:
        [x] = at.inputs
        moves = (at.dtype, x.dtype) == (narrow, FLOAT32) and commutes(x)
        return x.reading(*map(at.op, x.inputs)) if moves else None

    changed = True
    while changed:
        changed = rewrite(module, [drop_idle_convert, move_up, fold_constant])
        merge_common_subexpressions(module)
        for at in module:
            if at.module and at.op == Convert(narrow) and at not in own:
                changed |= _store_only_narrow(module, at)
    for at in module:
        widens = at.op == Convert(FLOAT32) and at.inputs[0].dtype == narrow and at not in own
        if widens and not isinstance(at.inputs[0].op, Contraction):  # which does it in its epilogue
            for reader in list(at.readers)[1:]:  # each widens for itself, so that this fuses into it
                _read_widened(module, reader, at, at.inputs[0])


def _is_outer_product(at: Instruction) -> bool:
    """It gains nothing, and it is how rotary embeddings turn positions into angles, which need all their bits."""
    return isinstance(at.op, MatMul) and at.inputs[0].dims[-1] == 1


def _overflows(x: Instruction, narrow: DType, factor: int = 1) -> bool:
    while isinstance(x.op, View):
        [x] = x.inputs
    if not isinstance(x.op, Literal):
        return False
    with np.errstate(over="ignore"):
        extremes = np.array([x.op.data.min(initial=0), x.op.data.max(initial=0)]) * factor
        return bool((np.isinf(extremes.astype(narrow)) & np.isfinite(extremes)).any())


def _store_only_narrow(module: Module, narrowed: Instruction) -> bool:
    """Other readers, such as a residual, take the narrow value too. Returns whether there were any."""
    [wide] = narrowed.inputs
    if wide.dtype != FLOAT32 or isinstance(wide.op, Parameter | Literal):
        return False
    module.move(narrowed, before=module.after(wide))
    others = [reader for reader in wide.readers if reader is not narrowed and not isinstance(reader.op, Return)]
    if any(isinstance(reader.op, Contraction) for reader in others):  # it would take a kernel to widen for that
        return False
    for reader in others:
        _read_widened(module, reader, wide, narrowed)
    return bool(others)


def _read_widened(module: Module, reader: Instruction, old: Instruction, narrow: Instruction) -> None:
    widened = module.insert(Convert(FLOAT32)(narrow), before=reader, origins=reader.origins)
    module.set_inputs(reader, [widened if x is old else x for x in reader.inputs])

"""One wide product in place of several that share their left operand, such as attention's queries, keys and values."""

from collections.abc import Hashable
from itertools import accumulate, filterfalse, pairwise

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import static
from fusile.ir.dtypes import Array, is_float
from fusile.ir.module import Instruction, Module
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add, Mul, Pointwise
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.ops.views import Slice
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.runner import takes_module

_NEUTRAL = {Add(): -0.0, Mul(): 1.0}


@takes_module
def merge_products(module: Module) -> None:
    """Their biases and scales merge too, so that these still fuse into the product."""
    forget_sharing(module)
    module.seal()
    place = {at: index for index, at in enumerate(module)}
    for x in place:
        products = (at for at in x.readers if at in place and _multiplies_by_weights(at, x))
        siblings = sorted(filterfalse(_has_other_epilogue, products), key=place.__getitem__)
        for kind in dict.fromkeys(map(_kind, siblings)):
            if len(alike := [at for at in siblings if at.module and _kind(at) == kind]) > 1:
                _merge(module, x, alike)


def _kind(at: Instruction) -> Hashable:
    """Narrow weights merge only with those of as many bits."""
    weights = at.inputs[1].op.evaluate()
    return at.op, weights.dtype, is_float(weights.dtype) or (int(weights.max()) - int(weights.min())).bit_length()


def _multiplies_by_weights(at: Instruction, x: Instruction) -> bool:
    if (
        not (at.op == MatMul() or isinstance(at.op, DequantizingMatMul))
        or at.inputs[0] is not x
        or not is_float(at.dtype)
    ):
        return False
    weights = at.inputs[1]
    return isinstance(weights.op, Literal) and weights.shape.rank == 2 and len(weights.readers) == 1


def _has_other_epilogue(at: Instruction) -> bool:
    """An activation or a residual would need a kernel of its own after the wide product."""
    while step := next(filter(None, (_next_step(at, op) for op in _NEUTRAL)), None):
        at = step[0]
    return any(isinstance(reader.op, Pointwise) for reader in at.readers)


def _merge(module: Module, x: Instruction, ends: list[Instruction]) -> None:
    first, widths = ends[0], [static(at.dims[-1]) for at in ends]
    origins = tuple(origin for at in ends for origin in at.origins)
    constants = zip(*(at.inputs[1:] for at in ends), strict=True)
    wide = first.op(x, *(Literal(np.hstack([each.op.evaluate() for each in alike]))() for alike in constants))
    while op := next((op for op in _NEUTRAL if any(_next_step(end, op) for end in ends)), None):
        steps = [_next_step(end, op) or (end, np.array(_NEUTRAL[op], x.dtype)) for end in ends]
        vectors = [np.broadcast_to(values, width) for (_, values), width in zip(steps, widths, strict=True)]
        wide, ends = op(wide, Literal(np.concatenate(vectors))()), [end for end, _ in steps]
    module.insert(wide, before=first, origins=origins)
    for end, (start, stop) in zip(ends, pairwise(accumulate([0, *widths])), strict=True):
        module.substitute(end, Slice((wide.shape.rank - 1,), (start,), (stop,))(wide))


def _next_step(at: Instruction, op: Pointwise) -> tuple[Instruction, Array] | None:
    """The one reader of `at`, if it applies `op` with a constant for each column; and those constants."""
    match list(at.readers):
        case [Instruction(found, [a, b]) as reader] if found == op and reader.dims == at.dims:
            other = b if a is at else a
            if isinstance(other.op, Literal) and all(dim == 1 for dim in other.dims[:-1]):
                return reader, other.op.data.reshape(-1)
    return None

"""Finding attention, whatever steps lie between its first product and its softmax."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from fusile.ir.dtypes import FLOAT32, finite_range, is_float, working_type
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ops.fused import Fused
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Convert, Div, Exp, IsNaN, Max, Mul, Pointwise, Sub, Where
from fusile.ops.reduce import ReduceMax, ReduceSum
from fusile.passes.fuse.grouping import fused
from fusile.passes.rewriting import rewrite, rule, scalar_value
from fusile.targets.common.online_attention import Attention, MaskedRows

_LONGEST_HEAD = 256  # a key and a value must each fit in one block


HasKernel = Callable[[Instruction], bool]
Suits = Callable[[Instruction, Collection[Instruction]], bool]  # of the first product, and the steps of the softmax


class _Softmax(NamedTuple):
    scores: Instruction
    masked_rows: MaskedRows


def _unconverted(at: Instruction, has_kernel: HasKernel) -> Instruction:
    while isinstance(at.op, Convert) and has_kernel(at) and is_float(at.inputs[0].dtype):
        [at] = at.inputs
    return at


def _floor_of(at: Instruction, floor: float) -> tuple[Instruction, bool]:
    """What `at` keeps from falling below `floor`, if it does."""
    if isinstance(at.op, Max) and scalar_value(at.inputs[1]) == floor:
        return at.inputs[0], True
    return at, False


def _softmax_in(weights: Instruction, has_kernel: HasKernel) -> _Softmax | None:
    match _unconverted(weights, has_kernel):
        case Instruction(Where(), [Instruction(IsNaN(), [tested]), zero, kept]) if tested is kept:
            found = _softmax_in(kept, has_kernel) if scalar_value(zero) == 0 else None
            return found and found._replace(masked_rows="any NaN is zero")
        case Instruction(Mul(), [powers, Instruction(Div(), [one, total])]) if scalar_value(one) == 1:
            pass
        case Instruction(Div(), [powers, total]):
            pass
        case _:
            return None
    match powers:
        case Instruction(Exp(), [Instruction(Sub(), [scores, peak])]) if scores.dtype == FLOAT32:
            (peak, finite), (total, guarded) = _floor_of(peak, finite_range(FLOAT32)[0]), _floor_of(total, 1)
            rows = (scores.shape.rank - 1,)
            spelled = (peak.op, peak.inputs, total.op, total.inputs)
            if finite == guarded and spelled == (ReduceMax(rows), (scores,), ReduceSum(rows), (powers,)):
                return _Softmax(scores, "zero" if guarded else "NaN")
    return None


def _scoring_steps(scores: Instruction, has_kernel: HasKernel) -> list[Instruction]:
    """A product, and the pointwise steps that lead from it to the scores. Empty if there is no such product."""

    def is_step(at: Instruction) -> bool:
        alike = [dim == 1 for dim in at.dims] == [dim == 1 for dim in scores.dims]
        return alike and isinstance(at.op, Pointwise) and has_kernel(at)

    steps = ancestors(scores, stop=lambda at: not is_step(at))
    sources = (x for x in (scores, *(x for at in steps for x in at.inputs)) if isinstance(x.op, MatMul))
    group = [product for product in sources if product.dims == scores.dims][:1]
    for at in steps:
        if any(x in group for x in at.inputs):
            group.append(at)
    return group


def _attend(has_kernel: HasKernel, suits: Suits, mixing: Instruction) -> Instruction | None:
    if type(mixing.op) is not MatMul or mixing.dtype.itemsize == 1:
        return None
    weights, values = mixing.inputs
    softmax = _softmax_in(weights, has_kernel)
    if not softmax or not (steps := _scoring_steps(softmax.scores, has_kernel)):
        return None
    normalizing = [at for at in ancestors(weights, stop=lambda at: at is softmax.scores) if at.inputs]
    inner = {*steps, *normalizing}
    scoring, heads = steps[0], (steps[0].inputs[0].dims[-1], values.dims[-1])
    if (
        any(reader not in inner and reader is not mixing for at in inner for reader in at.readers)
        or not suits(scoring, normalizing)
        or values in inner
        or (scoring.op, scoring.dtype, scoring.dims[:-1]) != (mixing.op, mixing.dtype, mixing.dims[:-1])
        or working_type(mixing.dtype) != FLOAT32
        or not all(isinstance(size, int) and 0 < size <= _LONGEST_HEAD for size in heads)
    ):
        return None
    scores = fused(steps)
    assert isinstance(scores.op, Fused)
    attention = Attention(scores.op.body, mixing.op.repeat, softmax.masked_rows)(values, *scores.inputs)
    attention.origins = tuple(dict.fromkeys((*scores.origins, *weights.origins, *mixing.origins)))
    return attention


def find_attention(module: Module, has_kernel: HasKernel, suits: Suits) -> None:
    rewrite(module, [rule(MatMul)(partial(_attend, has_kernel, suits))])

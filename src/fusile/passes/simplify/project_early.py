"""Moving a product with constant weights up to where it costs least.

It mixes channels and nothing else, so it may come before a resize, and be one with another product that it meets there.
Over a concat of channels it is a sum of products, each of which moves by itself.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import all_static, typical
from fusile.ir.dtypes import FLOAT32, FLOAT64, Array
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat, Gather
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add, Mul
from fusile.ops.views import Broadcast, Reshape, Slice, Transpose
from fusile.ops.window import Convolution
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.simplify.axis_flow import Step, moved_before, steps_before

_ELEMENT_COST = 16  # of a pass over memory, in multiply-adds
_MODERATE = 2.0**40
_LEAST_GAIN = 0.25  # of the product's own cost


def _weights(at: Instruction, axis: int) -> Array | None:
    """If `at` is a product with constants of its own that makes this axis: those, with their axis of results last."""
    match at:
        case Instruction(_, [_, weights]) if len(weights.readers) > 1:
            return None
        case Instruction(MatMul(), [_, Instruction(Literal(data))]) if at.op == MatMul() and data.ndim == 2:
            return data if axis == at.shape.rank - 1 else None
        case Instruction(Convolution(groups=1), [_, Instruction(Literal(data))]) if axis == 1:
            return np.moveaxis(data, 0, -1)
    return None


def _is_moderate(weights: Array) -> bool:
    """Whether a product of two such is far from overflow and from underflow."""
    return bool(1 / _MODERATE < np.abs(weights).max(initial=0) < _MODERATE)


def _is_linear(step: Step) -> bool:
    if isinstance(step.at.op, Add | Mul):
        return len(step.carriers) == (2 if isinstance(step.at.op, Add) else 1)
    return isinstance(step.at.op, Gather | Slice | Reshape | Transpose | Broadcast)


def _rows(x: Instruction, axis: int) -> int:
    return typical(x.shape.resized(axis, 1).elements)


def _projected(x: Instruction, axis: int, matrix: Array, merged: bool = False) -> Instruction:
    def times(data: Array, along: int) -> Instruction:
        return Literal(np.ascontiguousarray(np.moveaxis(np.moveaxis(data, along, -1) @ matrix, -1, along)))()

    if isinstance(x.op, Literal):
        return times(x.op.data, axis)
    if merged:
        return x.reading(x.inputs[0], times(x.inputs[1].op.evaluate(), int(isinstance(x.op, MatMul))))
    if axis == x.shape.rank - 1:
        return MatMul()(x, Literal(np.ascontiguousarray(matrix))())
    return Convolution()(
        x, Literal(np.ascontiguousarray(matrix.T).reshape(*matrix.T.shape, *[1] * (x.shape.rank - 2)))()
    )


class _Place(NamedTuple):
    """Where the product could be: before so many steps, which compute their last value from `source` alone."""

    steps: int
    source: Instruction
    axis: int
    unshared: bool  # whether only they read it


def _places(x: Instruction, axis: int, steps: Sequence[Step]) -> Iterator[_Place]:
    yield _Place(0, x, axis, len(x.readers) == 1)
    waiting, passed = {(x, axis)}, set()
    for count, step in enumerate(steps, 1):
        passed.add(step.at)
        waiting -= {(step.at, step.axis)}
        waiting |= {(operand, own) for operand, own in step.carriers if not isinstance(operand.op, Literal)}
        match list(waiting):
            case [(source, own)] if source.shape.rank > 1 and own in (1, source.shape.rank - 1):
                yield _Place(count, source, own, passed.issuperset(source.readers))


def _merging_gain(place: _Place, matrix: Array) -> int:
    """For each row, by making one product of the source and the one after it."""
    weights = _weights(place.source, place.axis)
    if weights is None or not place.unshared:
        return 0
    gain = weights.size + matrix.size - weights.size // len(matrix) * int(matrix.shape[1])
    return gain if gain > 0 and _is_moderate(weights) else 0


def _moved(x: Instruction, axis: int, matrix: Array, toll: int = 0) -> Instruction | None:
    """`x` times the matrix, if another place for the product saves enough, and the `toll` for each row besides."""
    steps, (old, new) = list(steps_before(x, axis, _is_linear)), matrix.shape
    stored = (_rows(at, own) * (not isinstance(at.op, Slice | Reshape | Transpose)) for at, own, _ in steps)
    widening = [rows * max(new - old, 0) * _ELEMENT_COST for rows in accumulate(stored, initial=0)]

    def cost(place: _Place) -> int:
        return _rows(place.source, place.axis) * (matrix.size - _merging_gain(place, matrix)) + widening[place.steps]

    best = min(_places(x, axis, steps), key=cost)
    if cost(best) >= _rows(x, axis) * ((1 - _LEAST_GAIN) * matrix.size - toll):
        return None

    def change(y: Instruction, own: int) -> Instruction:
        return _projected(y, own, matrix, merged=y is best.source and _merging_gain(best, matrix) > 0)

    return moved_before(steps[: best.steps], change, new) if best.steps else change(x, axis)


def _by_parts(joined: Instruction, axis: int, matrix: Array) -> Instruction | None:
    assert isinstance(joined.op, Concat)
    shares = [matrix[start:end] for start, end in pairwise(all_static(joined.op.starts(joined.input_shapes)))]
    toll = matrix.shape[1] * _ELEMENT_COST  # of adding its term
    terms = [
        _moved(x, axis, share, toll) if share.size else None for x, share in zip(joined.inputs, shares, strict=True)
    ]
    if not any(terms):
        return None
    if staying := [place for place, term in enumerate(terms) if term is None]:
        rest = [joined.inputs[place] for place in staying]
        together = joined.reading(*rest) if len(rest) > 1 else rest[0]
        terms.append(_projected(together, axis, np.concatenate([shares[place] for place in staying])))
    return reduce(lambda total, term: Add()(total, term), filter(None, terms))


@rule(MatMul, Convolution)
def _project(at: Instruction) -> Instruction | None:
    x, axis = at.inputs[0], 1 if isinstance(at.op, Convolution) else at.shape.rank - 1
    if at.dtype not in (FLOAT32, FLOAT64) or (weights := _weights(at, axis)) is None or not weights.size:
        return None
    if isinstance(at.op, Convolution) and (set(at.op.pads) != {0} or {*at.op.strides, *weights.shape[1:-1]} != {1}):
        return None
    if x.dims[axis] != len(weights):
        return None
    matrix = weights.reshape(len(weights), -1)
    if x.op == Concat(axis) and len(x.readers) == 1 and all(isinstance(part.dims[axis], int) for part in x.inputs):
        better = _by_parts(x, axis, matrix)
    else:
        better = _moved(x, axis, matrix)
    return better if better and better.dims == at.dims and _is_moderate(matrix) else None


def project_early(module: Module) -> None:
    with np.errstate(all="ignore"):
        rewrite(module, [_project])

"""What the models of `ai.onnx.ml` share: rows of features, labels, and the transforms of their scores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusile.builder.reductions import first_hit
from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import CLASSICAL
from fusile.frontends.onnx.registry import imports
from fusile.ir.dtypes import INT64, STRING, Array, DType
from fusile.ops.pointwise import Sigmoid
from fusile.ops.reduce import Softmax

imports_ml = partial(imports, domain=CLASSICAL)

Table = Any  # an attribute that is a list or a tensor; `table` reads it

_ZERO_SCORE = 1e-7
_WINITZKI = 0.147


def table(*choices: Table, dtype: DType | None = None) -> Array:
    """Whichever of these attributes is given, as a vector."""
    given = np.ravel(next((choice for choice in choices if np.size(choice)), ()))
    if dtype is None:
        return given.astype(STRING) if given.dtype.kind == "U" else given
    return given.astype(dtype, casting="same_kind" if given.size else "unsafe", copy=False)


def labels_from(strings: Table, integers: Table) -> Array:
    if not len(labels := table(strings, table(integers, dtype=INT64))):
        raise FusileError("it has no class labels")
    return labels


def as_rows(x: Value) -> Value:
    """A vector is one row."""
    if x.rank not in (1, 2) or x.dtype == STRING:
        raise FusileError(f"it takes rows of numbers, not {x.shape}")
    return x.unsqueeze(0) if x.rank == 1 else x


def _softmax_without_zeros(scores: Value) -> Value:
    powers = where(abs(scores) > _ZERO_SCORE, (scores - scores.max(1)).exp(), 0)
    return powers / powers.sum(1)


def _probit(chances: Value) -> Value:
    """By Winitzki's approximation of the inverse of erf, as in ONNX's reference and in ONNX Runtime."""
    x = 2 * chances - 1
    logarithm = ((1 - x) * (1 + x)).log()
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    size = (2 * ((middle * middle - logarithm / _WINITZKI).sqrt() - middle).at_least(0)).sqrt()
    return where(x < 0, -size, size)


TRANSFORMS: dict[str, Callable[[Value], Value]] = {  # in the order of their numbers
    "NONE": lambda scores: scores,
    "SOFTMAX": partial(apply, Softmax(1)),
    "LOGISTIC": partial(apply, Sigmoid()),
    "SOFTMAX_ZERO": _softmax_without_zeros,
    "PROBIT": _probit,
}


def transformed(scores: Value, transform: str) -> Value:
    if transform not in TRANSFORMS:
        raise FusileError(f"its post_transform is one of {list(TRANSFORMS)}, not {transform!r}")
    return TRANSFORMS[transform](scores)


def best_label(scores: Value, labels: Array) -> Value:
    if scores.dims[1] != len(labels):
        raise FusileError(f"it has {len(labels)} labels, but {scores.dims[1]} scores for a row")
    return constant(labels).gather(first_hit(scores, scores.max(1), 1).squeeze(1))


def both_classes(score: Value, is_chance: bool) -> Value:
    """Two columns from that of the second class, which is its chance or else its margin."""
    return where(constant([True, False]), 1 - score if is_chance else -score, score)


def binary_label(score: Value, boundary: float, labels: Array) -> Value:
    return constant(labels).gather((score > boundary).astype(INT64).squeeze(1))

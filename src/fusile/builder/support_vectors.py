"""Support vector machines, as matrix products."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fusile.builder.value import Value, apply, constant, where
from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT64, Array
from fusile.ops.coupling import Couple
from fusile.ops.pointwise import Pow, Sigmoid, Tanh

_LEAST_CHANCE = 1e-7
_NARROW_EXPONENT = 32  # terms up to this size cancel in float32 with an error of a few millionths


@dataclass(frozen=True)
class Similarity:
    """The kernel function."""

    kind: str  # "linear", "poly", "sigmoid" or "rbf"
    gamma: float = 0
    offset: float = 0
    degree: float = 0

    def weighted(self, x: Value, vectors: Array, weights: Array) -> Value:
        """[rows, results]: each row's similarities to the [count, features] vectors, times [count, results] weights."""
        if self.kind == "linear":
            return x @ constant(vectors.T.astype(FLOAT64) @ weights, x.dtype)
        return self._between(x, vectors) @ constant(weights, x.dtype)

    def _between(self, x: Value, vectors: Array) -> Value:
        if self.kind == "rbf":
            return self._radial(x, vectors)
        if self.kind not in ("poly", "sigmoid"):
            raise FusileError(f"its kernel is linear, poly, sigmoid or rbf, not {self.kind!r}")
        products = x @ constant(vectors.T, x.dtype) * self.gamma + self.offset
        return apply(Tanh(), products) if self.kind == "sigmoid" else apply(Pow(), products, x.like(self.degree))

    def _radial(self, x: Value, vectors: Array) -> Value:
        """A squared distance is two squares less a product. Measured from the vectors' centre, less of them cancels."""
        centre = vectors.mean(0, FLOAT64).astype(x.dtype)
        vectors = vectors.astype(FLOAT64) - centre
        squares = self.gamma * (vectors * vectors).sum(1)
        dtype = x.dtype if squares.max() <= _NARROW_EXPONENT else FLOAT64
        moved = x.astype(dtype) - constant(centre, dtype)
        products = moved @ constant(2 * self.gamma * vectors.T, dtype)
        exponents = products - constant(squares, dtype) - (moved * moved).sum(1) * self.gamma
        return exponents.astype(x.dtype).at_most(0).exp()


def pair_weights(coefficients: Array, counts: Array) -> Array:
    """[vectors, pairs] from LIBSVM's [classes - 1, vectors], where each class in turn has one of the `counts`.

    The pairs of classes are in the order of `np.triu_indices`, here and below.
    """
    spans = [slice(*ends) for ends in pairwise([0, *np.cumsum(counts)])]
    firsts, seconds = np.triu_indices(len(counts), 1)
    weights = np.zeros((coefficients.shape[1], len(firsts)), coefficients.dtype)
    for pair, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        weights[spans[first], pair] = coefficients[second - 1, spans[first]]
        weights[spans[second], pair] = coefficients[first, spans[second]]
    return weights


def votes(margins: Value, classes: int) -> Value:
    """How many pairs each class wins. A positive margin is a win for the first."""
    firsts, seconds = (np.eye(classes, dtype=margins.dtype)[side] for side in np.triu_indices(classes, 1))
    return (margins > 0).astype(margins.dtype) @ constant(firsts - seconds) + constant(seconds.sum(0))


def chances(margins: Value, slopes: Array, offsets: Array, classes: int) -> Value:
    """Platt's sigmoid gives the chances within each pair, which are then coupled."""
    wins = apply(Sigmoid(), -(margins * constant(slopes, margins.dtype) + constant(offsets, margins.dtype)))
    wins = wins.at_least(_LEAST_CHANCE).at_most(1 - _LEAST_CHANCE)
    pairs, upper = np.zeros((classes, classes), np.int64), np.triu_indices(classes, 1)
    pairs[upper] = np.arange(len(slopes))
    either, (own, other) = wins.gather(constant(pairs + pairs.T), 1), np.indices(pairs.shape)
    losses, alone = where(constant(own < other), 1 - either, either), constant(own == other)
    squares = where(alone, 0, losses * losses).sum(2)
    return apply(Couple(), where(alone, squares, either * (either - 1)))

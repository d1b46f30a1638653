"""From the chances of each class against each other one to those of all classes."""

from collections.abc import Iterator

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, FLOAT64, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape

MOST_SWEEPS = 100
TOLERANCE = 0.005  # divided by the number of classes


class Couple(Op, name="couple"):
    """For each matrix Q of [rows, classes, classes], the p with sum 1 that makes p Q p least.

    This is the second method of Wu, Lin and Weng (2004). It stops where LIBSVM does, since that is well before the
    limit, and trained models report what it has by then.
    """

    def infer(self, matrices: Shape) -> Shape:
        if matrices.rank != 3 or matrices.dtype not in (FLOAT32, FLOAT64):
            raise FusileError(f"it takes a stack of matrices of float32 or float64, not {matrices}")
        return Shape(matrices.dtype, matrices.dims[:2])

    def requires(self, matrices: Shape) -> Iterator[Guard]:
        yield Guard(matrices.dims[1], "==", matrices.dims[2], "its matrices must be square, not {} by {}")
        yield Guard(1, "<=", matrices.dims[1], "it needs a class")

    def evaluate(self, matrices: Array) -> Array:
        matrices, classes = matrices.astype(FLOAT64), matrices.shape[1]
        chances = np.full(matrices.shape[:2], 1 / classes)

        def gaps() -> Array:
            slopes = np.einsum("rij,rj->ri", matrices, chances)
            return np.asarray((chances * slopes).sum(1, keepdims=True) - slopes)

        for _ in range(MOST_SWEEPS):
            if not (unsettled := (np.abs(gaps()) >= TOLERANCE / classes).any(1)).any():
                break
            for at in range(classes):
                change = np.where(unsettled, gaps()[:, at] / matrices[:, at, at], 0)
                chances[:, at] += change
                chances /= 1 + change[:, None]
        return chances

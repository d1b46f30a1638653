"""Operators that choose elements by comparing them. They give indices, and a gather fetches the values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim, Size, static
from fusile.ir.dtypes import BOOL, INT64, Array, is_float, working_type
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape, TupleShape
from fusile.ops.pointwise import number_type


@dataclass(frozen=True)
class TopIndices(Op, name="top_indices"):
    """The indices of the `count` largest or smallest elements along `axis`, best first.

    Of equal elements the earlier one comes first. NaN is larger than any number.
    """

    axis: int
    count: Size
    largest: bool = True

    def infer(self, x: Shape) -> Shape:
        number_type(x)
        return Shape(INT64, [self.count if axis == self.axis else dim for axis, dim in enumerate(x.dims)])

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield Guard(0, "<=", self.count, "it cannot choose {1} elements")
        yield Guard(self.count, "<=", x.dims[self.axis], f"it cannot choose {{}} of the {{}} on axis {self.axis}")

    def evaluate(self, x: Array) -> Array:
        rows = np.moveaxis(x, self.axis, -1).astype(working_type(x.dtype), copy=False)
        if self.largest:  # negating the elements instead would be wrong for integers and NaN
            order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(rows, kind="stable")
        return np.asarray(np.moveaxis(order[..., : self.count], -1, self.axis), INT64)


def _ranked_rows(x: Array) -> Array:
    """Ranks stand in for the elements, because NumPy compares whole rows only for some types."""
    return np.unique(x.astype(working_type(x.dtype)).ravel(), return_inverse=True)[1].reshape(x.shape)


def _row_count(x: Shape) -> Size:
    if x.rank != 2:
        raise FusileError(f"it takes a matrix, not {x}")
    return x.dims[0]


@dataclass(frozen=True)
class OrderRows(Op, name="order_rows"):
    """The indices of a matrix's rows in lexicographic order, with ties and NaN as in `TopIndices`."""

    def infer(self, x: Shape) -> Shape:
        number_type(x)
        return Shape(INT64, [_row_count(x)])

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.lexsort([np.arange(len(x)), *_ranked_rows(x).T[::-1]]), INT64)


@dataclass(frozen=True)
class UniqueRows(Op, name="unique_rows"):
    """Groups a matrix's equal rows. The results are each group's first row, each row's group, and each group's size.

    The groups are in the order of their values if `ascending`, and otherwise in that of their first rows.
    """

    count: Dim
    ascending: bool = True

    def infer(self, x: Shape) -> Shape:
        return TupleShape(*(Shape(INT64, [length]) for length in (self.count, _row_count(x), self.count)))

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        axis = None if x.shape[1] == 1 else 0
        _, first, groups, sizes = np.unique(
            _ranked_rows(x), return_index=True, return_inverse=True, return_counts=True, axis=axis
        )
        order = np.arange(first.size) if self.ascending else np.argsort(first)
        return tuple(part.astype(INT64) for part in (first[order], np.argsort(order)[groups.ravel()], sizes[order]))

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.count,)


@dataclass(frozen=True)
class SuppressBoxes(Op, name="suppress_boxes"):
    """`suppress_boxes(corners, scores, eligible, threshold)`: the boxes chosen in each batch and class, then -1s.

    `corners` is [batch, box, 2, 2], the lower corner first; `scores` and `eligible` are [batch, class, box]. Up to
    `limit` boxes are chosen by score, but none whose intersection over union with one that was chosen before exceeds
    `threshold`.
    """

    limit: Size

    def infer(self, corners: Shape, scores: Shape, eligible: Shape, threshold: Shape) -> Shape:
        if (corners.dims[2:], scores.rank, threshold.rank, threshold.dtype) != ((2, 2), 3, 0, corners.dtype):
            raise FusileError(f"it cannot take the boxes {corners}, the scores {scores} and the threshold {threshold}")
        if not is_float(corners.dtype) or (eligible.dtype, eligible.dims) != (BOOL, scores.dims):
            raise FusileError(f"it takes floats and a boolean for each score, not {corners} and {eligible}")
        return Shape(INT64, [*scores.dims[:2], self.limit])

    def requires(self, corners: Shape, scores: Shape, *others: Shape) -> Iterator[Guard]:
        yield Guard(corners.dims[0], "==", scores.dims[0], "there are {} batches of boxes, but {} of scores")
        yield Guard(corners.dims[1], "==", scores.dims[2], "there are {} boxes, but {} scores")

    def evaluate(self, corners: Array, scores: Array, eligible: Array, threshold: Array) -> Array:
        chosen = np.full((*scores.shape[:2], static(self.limit)), -1, INT64)
        for batch, label in np.argwhere(eligible.any(axis=2)):
            waiting = np.flatnonzero(eligible[batch, label])
            waiting = waiting[np.argsort(-scores[batch, label, waiting], kind="stable")]
            for slot in range(chosen.shape[2]):
                if not waiting.size:
                    break
                best, waiting = waiting[0], waiting[1:]
                chosen[batch, label, slot] = best
                waiting = waiting[~(_overlaps(corners[batch, best], corners[batch, waiting]) > threshold)]
        return chosen


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. Two boxes without area give NaN, which exceeds no threshold."""
    shared = (np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])).clip(min=0).prod(axis=1)
    return np.asarray(shared / ((box[1] - box[0]).prod() + (others[:, 1] - others[:, 0]).prod(axis=1) - shared))

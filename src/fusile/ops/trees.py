"""Ensembles of decision trees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from fusile.ir.guards import Guard
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.reduce import Reduce, ReduceMax, ReduceMin, ReduceSum, neutral_element

REDUCTIONS: dict[str, type[Reduce]] = {"sum": ReduceSum, "min": ReduceMin, "max": ReduceMax}
_WALKS_AT_ONCE = 1 << 16


class Trees(NamedTuple):
    """A node is a split's number, or `~number` for a leaf. Several splits may lead to one node.

    A split passes a value that is among its members or, if it has none, one that is at most its threshold.
    """

    roots: Array  # [trees]: nodes
    features: Array  # [splits]: the column that each looks at
    thresholds: Array  # [splits]
    passes_nan: Array  # [splits]
    children: Array  # [splits, 2]: the node for a value that passes, and the one for any other
    owners: Array  # [members]: splits
    members: Array  # [members]
    leaves: Array  # [leaves, width]: values for consecutive targets
    first_targets: Array  # [leaves]

    def levels(self) -> list[Array]:
        """The splits in groups, each after all that lead to it."""
        waiting = np.bincount(self.children[self.children >= 0], minlength=len(self.children))
        levels = [np.flatnonzero(waiting == 0)]
        while len(levels[-1]):
            below = self.children[levels[-1]]
            below, counts = np.unique(below[below >= 0], return_counts=True)
            waiting[below] -= counts
            levels.append(below[waiting[below] == 0])
        if waiting.any():
            raise FusileError("one of its trees has a cycle")
        return levels[:-1]

    def check(self, features: int, targets: int) -> None:
        splits, (leaves, width) = len(self.features), self.leaves.shape
        for what, indices, start, end in (
            ("node", self.roots, -leaves, splits),
            ("node", self.children, -leaves, splits),
            ("split", self.owners, 0, splits),
            ("feature", self.features, 0, features),
            ("target", self.first_targets, 0, targets - width + 1),
        ):
            if (outside := indices[(indices < start) | (indices >= end)]).size:
                raise FusileError(f"its trees refer to the {what} {outside[0]}, which does not exist")

    def find_leaves(self, x: Array) -> Array:
        """[rows, trees]: where each walk ends."""
        has_members = np.bincount(self.owners, minlength=len(self.features)) > 0
        pairs = np.sort(_paired(self.owners, self.members))
        nodes = np.tile(self.roots, len(x))
        walking = np.flatnonzero(nodes >= 0)
        for _ in range(len(self.features) + 1):
            if not len(walking):
                return ~nodes.reshape(len(x), len(self.roots))
            splits = nodes[walking]
            values = x[walking // len(self.roots), self.features[splits]]
            passes, by_set = values <= self.thresholds[splits], has_members[splits]
            asked = _paired(splits[by_set], values[by_set])
            passes[by_set] = pairs.take(pairs.searchsorted(asked), mode="clip") == asked
            nodes[walking] = self.children[splits, 1 - np.where(np.isnan(values), self.passes_nan[splits], passes)]
            walking = walking[nodes[walking] >= 0]
        raise FusileError("one of its trees has a cycle")


def _paired(splits: Array, values: Array) -> Array:
    """Pairs that NumPy can sort and search."""
    return np.stack([splits, values], -1, dtype=FLOAT64).view(np.complex128)[:, 0]


@dataclass(frozen=True, kw_only=True)
class Ensemble(Op):
    """Combines the leaves that each row reaches. It does so in float64, so that ties do not depend on the order."""

    targets: int
    features: int  # a row has at least so many
    combine: str = "sum"  # or "min" or "max"

    @property
    def neutral(self) -> float:
        """The result for a target to which no leaf gives a value."""
        return neutral_element(REDUCTIONS[self.combine].combine, FLOAT64)

    def _combined(self, x: Array, trees: int, find: Callable[[Array], Array], leaves: Array, firsts: Array) -> Array:
        ufunc: np.ufunc = type(REDUCTIONS[self.combine].combine).function  # type: ignore[assignment]
        width = leaves.shape[1]
        totals = np.full((len(x), self.targets + width), self.neutral, FLOAT64)
        step = _WALKS_AT_ONCE // max(trees * width, 1) + 1
        for start in range(0, len(x), step):
            found = find(x[start : start + step])
            places = firsts[found] + totals.shape[1] * np.arange(start, start + len(found))[:, None]
            ufunc.at(
                totals.ravel(), (places[..., None] + np.arange(width)).ravel(), leaves[found].astype(FLOAT64).ravel()
            )
        return totals[:, : self.targets]


class Forest(Ensemble, name="forest"):
    """`forest(x, *Trees)`, from [rows, features] to [rows, targets]."""

    def infer(self, x: Shape, *tables: Shape) -> Shape:
        if x.rank != 2 or x.dtype not in (FLOAT32, FLOAT64):
            raise FusileError(f"it takes rows of float32 or float64, not {x}")
        if self.combine not in REDUCTIONS:
            raise FusileError(f"it combines leaves by one of {list(REDUCTIONS)}, not {self.combine!r}")
        roots, features, _, _, _, owners, _, leaves, _ = tables
        [trees], [splits], [members], [count, width] = roots.dims, features.dims, owners.dims, leaves.dims
        expected = (
            *(Shape(INT64, [trees]), Shape(INT64, [splits]), Shape(x.dtype, [splits]), Shape(bool, [splits])),
            *(Shape(INT64, [splits, 2]), Shape(INT64, [members]), Shape(x.dtype, [members])),
            *(Shape(FLOAT32 if leaves.dtype == FLOAT32 else FLOAT64, [count, width]), Shape(INT64, [count])),
        )
        for name, table, wanted in zip(Trees._fields, tables, expected, strict=True):
            if (table.dtype, table.dims) != (wanted.dtype, wanted.dims):
                raise FusileError(f"its {name} must be {wanted}, not {table}")
        return Shape(FLOAT64, [x.dims[0], self.targets])

    def requires(self, x: Shape, *tables: Shape) -> Iterator[Guard]:
        yield Guard(self.features, "<=", x.dims[1], "its trees need {} features, but a row has {}")

    def evaluate(self, x: Array, *tables: Array) -> Array:
        trees = Trees(*tables)
        trees.check(self.features, self.targets)
        return self._combined(x, len(trees.roots), trees.find_leaves, trees.leaves, trees.first_targets)

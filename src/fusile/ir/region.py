"""Boxes of elements, with which the alias analysis tells disjoint views from overlapping ones."""

from __future__ import annotations

from dataclasses import dataclass

from fusile.ir.dims import at_most
from fusile.ir.shape import Dims


@dataclass(frozen=True)
class Region:
    """The elements from `lower` up to, but without, `upper`."""

    lower: Dims
    upper: Dims

    @staticmethod
    def whole(dims: Dims) -> Region:
        return Region((0,) * len(dims), dims)

    def may_overlap(self, other: Region) -> bool:
        ends = zip(self.lower, self.upper, other.lower, other.upper, strict=True)
        return not any(
            at_most(high, other_low) or at_most(other_high, low) for low, high, other_low, other_high in ends
        )

    def permuted(self, order: tuple[int, ...]) -> Region:
        return Region(tuple(self.lower[axis] for axis in order), tuple(self.upper[axis] for axis in order))

    def spread(self, own: Dims, target: Dims) -> Region:
        """Where this region of a tensor of `own` dimensions lands when that is broadcast to `target`."""
        lower, upper = [*Region.whole(target).lower], [*target]
        for axis in range(-len(own), 0):
            if own[axis] != 1:
                lower[axis], upper[axis] = self.lower[axis], self.upper[axis]
        return Region(tuple(lower), tuple(upper))

    def gathered(self, source: Dims) -> Region:
        """What this region of a broadcast tensor reads of the original, whose dimensions are `source`."""
        axes = range(-len(source), 0)
        return Region(
            tuple(0 if source[axis] == 1 else self.lower[axis] for axis in axes),
            tuple(1 if source[axis] == 1 else self.upper[axis] for axis in axes),
        )

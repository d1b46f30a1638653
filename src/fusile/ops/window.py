"""Operators that slide a window over the spatial axes of a tensor of [batch, channels, *spatial]."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Self

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size, all_static, product
from fusile.ir.dtypes import Array, working_type
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims, Order, Shape
from fusile.ops.matmul import Anchor, Contraction
from fusile.ops.pointwise import Add, Binary, Max, number_type
from fusile.ops.reduce import neutral_element, sum_type


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True, kw_only=True)
class Windowed(Anchor):
    """`pads` holds the padding before each spatial axis, then that after each. Empty attributes mean defaults."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: Dims = ()
    channels_last: bool = False  # the result's layout

    def normalized(self, *inputs: Shape) -> Self:
        rank = inputs[0].rank - 2 if inputs else 1
        ones = (1,) * rank
        op = replace(
            self, strides=self.strides or ones, dilations=self.dilations or ones, pads=self.pads or (0, 0) * rank
        )
        if rank < 1 or (len(op.strides), len(op.dilations), len(op.pads)) != (rank, rank, 2 * rank):
            raise FusileError(f"its strides, dilations and pads do not fit a tensor of rank {rank + 2}")
        if min(op.strides + op.dilations) < 1:
            raise FusileError("strides and dilations must be positive")
        return op

    def positions(self, spatial: Sequence[Size], window: Sequence[Size]) -> Dims:
        """How many places the window takes on each axis."""
        if len(window) != len(spatial):
            raise FusileError(f"a window of {list(window)} does not fit {len(spatial)} spatial axes")
        padded = [size + self.pads[axis] + self.pads[axis + len(spatial)] for axis, size in enumerate(spatial)]
        axes = zip(padded, window, self.dilations, self.strides, strict=True)
        return tuple((size - (taps - 1) * dilation - 1) // stride + 1 for size, taps, dilation, stride in axes)

    def _result(self, x: Shape, channels: Size, window: Sequence[Size]) -> Shape:
        positions = self.positions(x.dims[2:], window)
        if any(isinstance(count, int) and count < 0 for count in positions):
            raise FusileError(f"a window of {list(window)} is larger than the padded input {x}")
        order = channels_last(x.rank) if self.channels_last else range(x.rank)
        return Shape.in_order(x.dtype, (x.dims[0], channels, *positions), order)

    def _guards(self, x: Shape, window: Sequence[Size]) -> Iterator[Guard]:
        yield from (Guard(0, "<=", pad, "padding cannot be {1}") for pad in self.pads)
        for count in self.positions(x.dims[2:], window):
            yield Guard(0, "<=", count, "the window is larger than the padded input")

    def _taps(self, x: Array, window: Sequence[int], fill: float) -> Iterator[Array]:
        """For each place in the window, the elements that pass under it."""
        rank, positions, pads = len(window), self.positions(x.shape[2:], window), all_static(self.pads)
        widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
        padded = np.pad(x.astype(working_type(x.dtype), copy=False), widths, constant_values=fill)
        for tap in itertools.product(*map(range, window)):
            axes = zip(tap, self.dilations, positions, self.strides, strict=True)
            under = (slice(at * gap, at * gap + count * step, step) for at, gap, count, step in axes)
            yield padded[slice(None), slice(None), *under]


@dataclass(frozen=True, kw_only=True)
class Convolution(Windowed, Contraction, name="convolution"):
    """`convolution(x, weights)`, with weights of [filters, channels / groups, *window]."""

    groups: int = 1

    def infer(self, x: Shape, weights: Shape) -> Shape:
        number_type(x, weights)
        if self.groups < 1 or weights.rank != x.rank:
            raise FusileError(f"weights of {weights} in {self.groups} groups do not fit the input {x}")
        return self._result(x, weights.dims[0], weights.dims[2:])

    def requires(self, x: Shape, weights: Shape) -> Iterator[Guard]:
        yield Guard(
            x.dims[1], "==", weights.dims[1] * self.groups, "the input has {} channels, but the weights take {}"
        )
        yield Guard(weights.dims[0] % self.groups, "==", 0, "the filters do not divide into the groups")
        yield from self._guards(x, weights.dims[2:])

    def evaluate(self, x: Array, weights: Array) -> Array:
        positions = all_static(self.positions(x.shape[2:], weights.shape[2:]))
        filters, channels, *window = weights.shape
        grouped = weights.reshape(self.groups, filters // self.groups, channels, math.prod(window))
        by_tap = np.moveaxis(grouped, -1, 0).astype(working_type(x.dtype), order="C")
        total = np.zeros((len(x), *grouped.shape[:2], math.prod(positions)), by_tap.dtype)
        for matrix, under in zip(by_tap, self._taps(x, window, 0), strict=True):
            total += matrix @ under.reshape(len(x), self.groups, channels, total.shape[-1])
        return total.reshape(len(x), filters, *positions)

    def is_depthwise(self, weights: Shape) -> bool:
        return self.groups == weights.dims[0] != 1 and weights.dims[1] == 1

    def flops(self, result: Shape, x: Shape, weights: Shape) -> Size:
        return 2 * result.elements * product(weights.dims[1:])


@dataclass(frozen=True, kw_only=True)
class Pool(Windowed):
    """Combines what lies under the window, channel by channel. Padding takes no part."""

    window: Dims
    combine: ClassVar[Binary]

    def infer(self, x: Shape) -> Shape:
        self.combine.infer(x, x)
        return self._result(x, x.dims[1], self.window)

    def requires(self, x: Shape) -> Iterator[Guard]:
        yield from (Guard(1, "<=", taps, "a window cannot have size {1}") for taps in self.window)
        yield from self._guards(x, self.window)

    def evaluate(self, x: Array) -> Array:
        taps = self._taps(x, all_static(self.window), neutral_element(self.combine, x.dtype))
        return reduce(self.combine.evaluate, taps, next(taps).astype(sum_type(x.dtype)))

    def flops(self, result: Shape, x: Shape) -> Size:
        return result.elements * product(self.window)


class MaxPool(Pool, name="max_pool"):
    combine = Max()


class SumPool(Pool, name="sum_pool"):
    combine = Add()

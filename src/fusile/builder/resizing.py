"""Resizing. Each axis is resampled on its own, by picking neighbours or by blending them."""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import reduce

from fusile.builder.context import Context
from fusile.builder.indexing import unstack
from fusile.builder.interpolation import Filter, Taps, blending_type, ceil, floor, nearest_index, sample
from fusile.builder.scaling import Axis, Plan, real
from fusile.builder.value import Value, apply, where
from fusile.ir.dims import at_most, ceil_divide, maximum, product, static, typical
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, finite_range, is_float
from fusile.ops.pointwise import Round

POSITIONS: dict[str, Callable[[Axis, Value], Value]] = {
    "half_pixel": Axis.half_pixel,
    "half_pixel_symmetric": Axis.half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis, x: where(real(axis.length) > 1, axis.half_pixel(x), 0),
    "align_corners": Axis.align_corners,
    "asymmetric": Axis.unscaled,
    "tf_half_pixel_for_nn": lambda axis, x: axis.unscaled(x + 0.5),
}

# The coordinates and roundings under which a whole factor merely repeats each element.
REPEATING = {
    *itertools.product(["asymmetric", "tf_half_pixel_for_nn"], ["floor"]),
    *itertools.product(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"], ["round_prefer_floor", "round_prefer_ceil"]
    ),
}

ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda position: ceil(position - 0.5),
    "round_prefer_ceil": lambda position: floor(position + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def positions_in(plan: Plan, coordinates: str) -> dict[int, Value]:
    """For each axis that changes, where the result's elements lie in the input."""
    return {at: POSITIONS[coordinates](axis, axis.places) for at, axis in plan.items() if axis.whole_factor != 1}


def cropped_positions(plan: Plan, roi: Sequence[Value]) -> dict[int, Value]:
    """`roi` holds the start of each axis and then the ends, as fractions of it."""
    return {
        at: axis.cropped(axis.places, start.astype(FLOAT64), end.astype(FLOAT64))
        for (at, axis), start, end in zip(plan.items(), roi, roi[len(plan) :], strict=False)
        if axis.whole_factor != 1 or start.data != 0 or end.data != 1
    }


def filled_outside(y: Value, plan: Plan, positions: dict[int, Value], fill: float) -> Value:
    for at, position in positions.items():
        rounded = position.astype(FLOAT32)  # an end of the axis must not be missed by a rounding error
        y = where(_along((rounded < 0) | (rounded > plan[at].size - 1), at, y), fill, y)
    return y


def _cheapest_order(plan: Plan, axes: Collection[int], antialias: bool = False) -> list[int]:
    """An inner axis costs most, so it comes when the tensor is smallest. Antialiasing hints that open sizes shrink."""

    def shrinks(axis: Axis) -> bool:
        return not at_most(axis.size, axis.length) if antialias else typical(axis.length) < typical(axis.size)

    shrinking = sorted(at for at in axes if shrinks(plan[at]))
    return shrinking + sorted(set(axes) - set(shrinking), reverse=True)


def picked(x: Value, plan: Plan, places: dict[int, Value], repeats: bool) -> Value:
    """The elements at `places`. If it `repeats` each one under a whole factor, such an axis is a broadcast."""
    factors = {at: factor for at in places if repeats and (factor := plan[at].whole_factor)}
    for at in _cheapest_order(plan, places.keys() - factors):
        x = x.gather(nearest_index(places[at], plan[at].size), at)
    groups = [(size, factors[at]) if at in factors else (size,) for at, size in enumerate(x.dims)]
    spread = x.unsqueeze(*(at + 1 + earlier for earlier, at in enumerate(sorted(factors))))
    return spread.broadcast(*(size for group in groups for size in group)).reshape(*map(product, groups))


def interpolated(
    context: Context,
    x: Value,
    plan: Plan,
    positions: dict[int, Value],
    filter_: Filter,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Value:
    y = x
    for at in _cheapest_order(plan, positions, antialias):
        smooths = antialias and not plan[at].whole_factor
        taps = _smoothing_taps(context, plan[at], positions[at], filter_) if smooths else filter_.taps(positions[at])
        y = (_smoothed if smooths else _blended)(y, at, taps.within(plan[at].size) if exclude_outside else taps)
    if positions and not is_float(x.dtype):
        lowest, highest = finite_range(x.dtype)
        y = apply(Round(), y).at_least(lowest).at_most(highest)
    return y.astype(x.dtype)


def _along(vector: Value, at: int, x: Value) -> Value:
    """`vector`, ready to broadcast along one axis of `x`."""
    return vector.reshape(*vector.dims, *[1] * (x.rank - 1 - at))


def _blended(x: Value, at: int, taps: Taps) -> Value:
    """A few taps are gathers, which keep the layout of `x`."""
    x = x.astype(blending_type(x.dtype))
    tables = (
        unstack(table, 0, static(table.dims[0])) for table in (taps.index(x.dims[at]), taps.weight.astype(x.dtype))
    )
    return reduce(
        Value.__add__, (x.gather(index, at) * _along(weight, at, x) for index, weight in zip(*tables, strict=True))
    )


def _smoothing_taps(context: Context, axis: Axis, position: Value, filter_: Filter) -> Taps:
    """Antialiasing widens the filter as much as the axis shrinks."""
    widening = axis.step.at_least(1)
    if isinstance(axis.numerator, Value):
        [radius] = context.sizes(ceil(widening * filter_.radius).astype(INT64))
    else:
        radius = maximum(filter_.radius, ceil_divide(filter_.radius * axis.denominator, axis.numerator))
    return filter_.widened_taps(position, widening, radius)


def _smoothed(x: Value, at: int, taps: Taps) -> Value:
    """The later axes serve as the channels of a blend. If there are none, the earlier ones do."""
    before, size, after = product(x.dims[:at]), x.dims[at], product(x.dims[at + 1 :])
    order = (2, 1, 0) if after == 1 else (0, 1, 2)
    lines = x.reshape(before, size, after).transpose(*order)
    y = sample(lines, [Taps(taps.place.unsqueeze(1), taps.weight.unsqueeze(1))], zero_outside=False)
    return y.transpose(*order).reshape(*x.dims[:at], y.dims[1], *x.dims[at + 1 :])

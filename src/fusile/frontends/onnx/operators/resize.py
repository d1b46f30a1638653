"""Resize and Upsample. Each axis is resampled on its own, by gathering neighbours and blending them."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from fusile.builder.deduction import ROOMY_SIZE
from fusile.builder.value import Value, apply, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.interpolation import (
    LINEAR,
    Filter,
    Tap,
    blending_type,
    ceil,
    cubic,
    floor,
    nearest_index,
)
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product, typical
from fusile.ir.dtypes import FLOAT32, FLOAT64, INT64, finite_range, is_float
from fusile.ir.guards import Guard
from fusile.ir.op import normalize_axes
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Round


def _real(size: Size) -> Value:
    return from_sizes(size).astype(FLOAT64)


@dataclass(frozen=True)
class Axis:
    """An axis that goes from `size` to `length`, at a scale of `numerator / denominator`.

    The scale stays a ratio so that a position halfway between two elements is computed exactly.
    """

    size: Size
    length: Size
    numerator: Size | Value  # a tensor if only the call knows it
    denominator: Size = 1

    @property
    def whole_factor(self) -> int | None:
        if isinstance(self.numerator, Value):
            return None
        factor = typical(self.numerator) // max(typical(self.denominator), 1)
        whole = factor * self.denominator == self.numerator and factor * self.size == self.length
        return factor if whole and factor else None

    @property
    def places(self) -> Value:
        return iota(self.length).astype(FLOAT64)

    @property
    def step(self) -> Value:
        """How far apart the result's elements lie in the input."""
        return self.unscaled(_real(1))

    def unscaled(self, x: Value) -> Value:
        return x * self.denominator / self.numerator

    def half_pixel(self, x: Value) -> Value:
        return self.unscaled(x + 0.5) - 0.5

    def half_pixel_symmetric(self, x: Value) -> Value:
        return (_real(self.size) - self.unscaled(_real(self.length))) / 2 + self.half_pixel(x)

    def align_corners(self, x: Value) -> Value:
        return x * (self.size - 1) / maximum(self.length - 1, 1)

    def cropped(self, x: Value, start: Value, end: Value) -> Value:
        several = start * (self.size - 1) + (end - start) * self.align_corners(x)
        return where(_real(self.length) > 1, several, (start + end) / 2 * (self.size - 1))


Plan = dict[int, Axis]

_POSITIONS: dict[str, Callable[[Axis, Value], Value]] = {
    "half_pixel": Axis.half_pixel,
    "half_pixel_symmetric": Axis.half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis, x: where(_real(axis.length) > 1, axis.half_pixel(x), 0),
    "align_corners": Axis.align_corners,
    "asymmetric": Axis.unscaled,
    "tf_half_pixel_for_nn": lambda axis, x: axis.unscaled(x + 0.5),
}
_CROP = "tf_crop_and_resize"

# The coordinates and roundings under which a whole factor merely repeats each element.
_REPEATING = {
    *itertools.product(["asymmetric", "tf_half_pixel_for_nn"], ["floor"]),
    *itertools.product(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"], ["round_prefer_floor", "round_prefer_ceil"]
    ),
}

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda position: ceil(position - 0.5),
    "round_prefer_ceil": lambda position: floor(position + 0.5),
    "floor": floor,
    "ceil": ceil,
}


@imports("Resize", since=11)
def resize(
    site: Site,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    coordinates, filters = coordinate_transformation_mode, {"linear": LINEAR, "cubic": cubic(cubic_coeff_a)}
    _check_choice("mode", mode, ["nearest", *filters])
    _check_choice("coordinate_transformation_mode", coordinates, [*_POSITIONS, _CROP])
    _check_choice("nearest_mode", nearest_mode, list(_ROUNDINGS))
    axes = normalize_axes(axes, x.rank) or tuple(range(x.rank))
    plan = _plan(site, x, axes, scales, sizes, keep_aspect_ratio_policy)

    if coordinates == _CROP:
        positions = _cropped_positions(plan, _numbers(site, roi, 2 * len(axes), "roi"))
    else:
        positions = _positions(plan, coordinates)
    if mode != "nearest":
        y = _interpolated(site, x, plan, positions, filters[mode], bool(antialias), bool(exclude_outside))
    else:
        places = {at: _ROUNDINGS[nearest_mode](position) for at, position in positions.items()}
        y = _picked(x, plan, places, repeats=(coordinates, nearest_mode) in _REPEATING)
    if coordinates == _CROP:
        for at, position in positions.items():
            rounded = position.astype(FLOAT32)  # an end of the axis must not be missed by a rounding error
            y = where(_along((rounded < 0) | (rounded > plan[at].size - 1), at, y), extrapolation_value, y)
    return y


@imports("Upsample", since=7)
@imports("Resize", since=10)
def resize_asymmetric(site: Site, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The early forms, whose nearest element is the one before if an axis grows, and the one after if it shrinks."""
    _check_choice("mode", mode, ["nearest", "linear", "bilinear"])
    plan = _plan(site, x, tuple(range(x.rank)), scales.astype(FLOAT32), None, "stretch")
    positions = _positions(plan, "asymmetric")
    if mode != "nearest":
        return _interpolated(site, x, plan, positions, LINEAR, antialias=False, exclude_outside=False)
    places = {at: where(plan[at].step > 1, ceil(position), floor(position)) for at, position in positions.items()}
    return _picked(x, plan, places, repeats=True)


def _check_choice(name: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise FusileError(f"{name} must be one of {', '.join(choices)}, not {given!r}")


def _plan(site: Site, x: Value, axes: Ints, scales: Value | None, sizes: Value | None, policy: str) -> Plan:
    _check_choice("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    if sizes is None or sizes.dims == (0,):  # before opset 13, an empty tensor stands for one that is left out
        numbers = _numbers(site, scales, len(axes), "scales")
        return {at: _scaled(site, x.dims[at], scale) for at, scale in zip(axes, numbers, strict=True)}
    if scales is not None and isinstance(scales.shape.elements, int) and scales.shape.elements:
        raise FusileError("it takes scales or sizes, but not both")
    if len(lengths := site.sizes(sizes)) != len(axes):
        raise FusileError(f"{len(axes)} axes need as many sizes, not {len(lengths)}")
    pairs = [(length, x.dims[at]) for at, length in zip(axes, lengths, strict=True)]
    if policy == "stretch":
        return {at: Axis(size, length, length, size) for at, (length, size) in zip(axes, pairs, strict=True)}
    pick_size, pick_scale = (minimum, Value.at_most) if policy == "not_larger" else (maximum, Value.at_least)
    scale = reduce(pick_scale, (_real(length) / size for length, size in pairs))

    def rounded(own: Size) -> Size:
        return pick_size(
            *(length if size == own else (2 * own * length + size) // (2 * size) for length, size in pairs)
        )

    return {at: Axis(x.dims[at], rounded(x.dims[at]), scale) for at in axes}


def _numbers(site: Site, vector: Value | None, count: int, name: str) -> list[Value]:
    """The elements of a vector. Exporters join constant parts to computed ones, and those stay constant here."""

    def elements(part: Value) -> list[Value]:
        if isinstance(part.instruction.op, Concat):
            return [element for operand in part.instruction.inputs for element in elements(Value(operand))]
        [length] = site.constant(from_sizes(part.dims))
        return [part.slice(0, at, at + 1).reshape() for at in range(length)]

    if vector is None or vector.rank != 1 or len(found := elements(vector)) != count:
        raise FusileError(f"it needs {count} numbers as its {name}")
    return found


def _scaled(site: Site, size: Size, scale: Value) -> Axis:
    """The length is the float32 product of size and scale, rounded down."""
    if scale.data is None:
        [length] = site.sizes((scale * size).astype(INT64))
        return Axis(size, length, scale.astype(FLOAT64))
    if not 0 < scale.data < np.inf:
        raise FusileError(f"a scale must be positive, not {scale.data}")
    ratio = _simplest_ratio(float(scale.data))
    if ratio == 1:
        length = size
    elif not isinstance(size, int) and (longest := _longest_exact(float(scale.data), ratio)) >= ROOMY_SIZE:
        site.assume(Guard(size, "<=", longest))
        length = size * ratio.numerator // ratio.denominator
    else:
        [length] = site.sizes((scale.astype(FLOAT32) * size).astype(INT64))
    return Axis(size, length, ratio.numerator, ratio.denominator)


def _longest_exact(scale: float, ratio: Fraction) -> int:
    """Up to which size the float32 product with `scale` rounds down to what the product with `ratio` does.

    A whole product is missed if the scale falls short by half of the finest float32 step. Any other lies at least
    1 / denominator from the integers, which two roundings cannot bridge while the numerator stays small.
    """
    if scale == ratio:
        return 2**24 // (ratio.numerator // (ratio.numerator & -ratio.numerator))  # powers of two cost no digits
    return 0 if scale <= ratio * (1 - Fraction(1, 2**25)) else (2**23 - 1) // ratio.numerator


def _simplest_ratio(scale: float) -> Fraction:
    """What a float32 stands for. 0.7 is stored as slightly less, yet it takes 10 elements to 7."""
    candidates = (Fraction(scale).limit_denominator(2**bits) for bits in range(32))
    return next((ratio for ratio in candidates if np.float32(ratio) == scale), Fraction(scale))


def _positions(plan: Plan, coordinates: str) -> dict[int, Value]:
    """For each axis that changes, where the result's elements lie in the input."""
    return {at: _POSITIONS[coordinates](axis, axis.places) for at, axis in plan.items() if axis.whole_factor != 1}


def _cropped_positions(plan: Plan, roi: list[Value]) -> dict[int, Value]:
    return {
        at: axis.cropped(axis.places, start.astype(FLOAT64), end.astype(FLOAT64))
        for (at, axis), start, end in zip(plan.items(), roi, roi[len(plan) :], strict=False)
        if axis.whole_factor != 1 or start.data != 0 or end.data != 1
    }


def _cheapest_order(plan: Plan, axes: Collection[int]) -> list[int]:
    """Gathering on an inner axis costs most, so it comes when the tensor is smallest."""
    shrinking = sorted(at for at in axes if typical(plan[at].length) < typical(plan[at].size))
    return shrinking + sorted(set(axes) - set(shrinking), reverse=True)


def _picked(x: Value, plan: Plan, places: dict[int, Value], repeats: bool) -> Value:
    """The elements at `places`. If it `repeats` each one under a whole factor, such an axis is a broadcast."""
    factors = {at: factor for at in places if repeats and (factor := plan[at].whole_factor)}
    for at in _cheapest_order(plan, places.keys() - factors):
        x = x.gather(nearest_index(places[at], plan[at].size), at)
    groups = [(size, factors[at]) if at in factors else (size,) for at, size in enumerate(x.dims)]
    spread = x.unsqueeze(*(at + 1 + earlier for earlier, at in enumerate(sorted(factors))))
    return spread.broadcast(*(size for group in groups for size in group)).reshape(*map(product, groups))


def _interpolated(
    site: Site,
    x: Value,
    plan: Plan,
    positions: dict[int, Value],
    filter_: Filter,
    antialias: bool,
    exclude_outside: bool,
) -> Value:
    y = x.astype(blending_type(x.dtype)) if positions else x
    for at in _cheapest_order(plan, positions):
        if antialias and not plan[at].whole_factor:
            y = _smoothed(site, y, at, plan[at], positions[at], filter_, exclude_outside)
        else:
            y = _blended(y, at, filter_.taps(positions[at]), exclude_outside)
    if positions and not is_float(x.dtype):
        lowest, highest = finite_range(x.dtype)
        y = apply(Round(), y).at_least(lowest).at_most(highest)
    return y.astype(x.dtype)


def _along(vector: Value, at: int, x: Value) -> Value:
    """`vector`, ready to broadcast along one axis of `x`."""
    return vector.reshape(*vector.dims, *[1] * (x.rank - 1 - at))


def _blended(x: Value, at: int, taps: list[Tap], exclude_outside: bool) -> Value:
    size, weights = x.dims[at], [tap.weight for tap in taps]
    if exclude_outside:
        weights = [where(tap.inside(size), tap.weight, 0) for tap in taps]
        total = reduce(Value.__add__, weights)
        weights = [weight / total for weight in weights]
    terms = (
        x.gather(tap.index(size), at) * _along(weight.astype(x.dtype), at, x)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(Value.__add__, terms)


def _smoothed(
    site: Site, x: Value, at: int, axis: Axis, position: Value, filter_: Filter, exclude_outside: bool
) -> Value:
    """Antialiasing widens the filter as much as the axis shrinks. The taps vary in number, so they form an axis."""
    widening = axis.step.at_least(1)
    if isinstance(axis.numerator, Value):
        [radius] = site.sizes(ceil(widening * filter_.radius).astype(INT64))
    else:
        radius = maximum(filter_.radius, ceil_divide(filter_.radius * axis.denominator, axis.numerator))
    places = floor(position) + (iota(2 * radius) + (1 - radius)).astype(FLOAT64).unsqueeze(1)
    taps = Tap(places, filter_.weight(abs(places - position) / widening))
    weights = where(taps.inside(axis.size), taps.weight, 0) if exclude_outside else taps.weight
    weights = (weights / weights.sum(0)).astype(x.dtype)
    return (x.gather(taps.index(axis.size), at) * _along(weights, at, x)).sum(at).squeeze(at)

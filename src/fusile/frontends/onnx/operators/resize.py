"""Resize and Upsample."""

from collections.abc import Sequence

from fusile.builder import resizing
from fusile.builder.interpolation import LINEAR, ceil, cubic, floor
from fusile.builder.scaling import Plan, in_proportion, scaled, stretched
from fusile.builder.value import Value, from_sizes, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32
from fusile.ir.op import normalize_axes
from fusile.ops.indexing import Concat

_CROP = "tf_crop_and_resize"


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
    _check_choice("coordinate_transformation_mode", coordinates, [*resizing.POSITIONS, _CROP])
    _check_choice("nearest_mode", nearest_mode, list(resizing.ROUNDINGS))
    axes = normalize_axes(axes, x.rank) or tuple(range(x.rank))
    plan = _plan(site, x, axes, scales, sizes, keep_aspect_ratio_policy)

    if coordinates == _CROP:
        positions = resizing.cropped_positions(plan, _numbers(site, roi, 2 * len(axes), "roi"))
    else:
        positions = resizing.positions_in(plan, coordinates)
    if mode != "nearest":
        y = resizing.interpolated(site, x, plan, positions, filters[mode], bool(antialias), bool(exclude_outside))
    else:
        places = {at: resizing.ROUNDINGS[nearest_mode](position) for at, position in positions.items()}
        y = resizing.picked(x, plan, places, repeats=(coordinates, nearest_mode) in resizing.REPEATING)
    return resizing.filled_outside(y, plan, positions, extrapolation_value) if coordinates == _CROP else y


@imports("Upsample", since=7)
@imports("Resize", since=10)
def resize_asymmetric(site: Site, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The early forms, whose nearest element is the one before if an axis grows, and the one after if it shrinks."""
    _check_choice("mode", mode, ["nearest", "linear", "bilinear"])
    plan = _plan(site, x, tuple(range(x.rank)), scales.astype(FLOAT32), None, "stretch")
    positions = resizing.positions_in(plan, "asymmetric")
    if mode != "nearest":
        return resizing.interpolated(site, x, plan, positions, LINEAR)
    places = {at: where(plan[at].step > 1, ceil(position), floor(position)) for at, position in positions.items()}
    return resizing.picked(x, plan, places, repeats=True)


def _check_choice(name: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise FusileError(f"{name} must be one of {', '.join(choices)}, not {given!r}")


def _plan(site: Site, x: Value, axes: Ints, scales: Value | None, sizes: Value | None, policy: str) -> Plan:
    _check_choice("keep_aspect_ratio_policy", policy, ["stretch", "not_larger", "not_smaller"])
    if sizes is None or sizes.dims == (0,):  # before opset 13, an empty tensor stands for one that is left out
        numbers = _numbers(site, scales, len(axes), "scales")
        return {at: scaled(site, x.dims[at], scale) for at, scale in zip(axes, numbers, strict=True)}
    if scales is not None and isinstance(scales.shape.elements, int) and scales.shape.elements:
        raise FusileError("it takes scales or sizes, but not both")
    if len(lengths := site.sizes(sizes)) != len(axes):
        raise FusileError(f"{len(axes)} axes need as many sizes, not {len(lengths)}")
    wanted = dict(zip(axes, lengths, strict=True))
    return stretched(x, wanted) if policy == "stretch" else in_proportion(x, wanted, covering=policy == "not_smaller")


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

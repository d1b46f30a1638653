"""What operators took in opsets 1 to 8. Each is said again in a later form."""

from fusile.builder.value import Value, constant, from_sizes
from fusile.errors import FusileError
from fusile.frontends.onnx import reader
from fusile.frontends.onnx.registry import Ints, Sizes, import_as, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT32


def _placed(operand: Value, axis: int, x: Value) -> Value:
    """`operand`, ready to broadcast with `x` from `axis` on."""
    if operand.shape.elements == 1:
        return operand.reshape()
    if (following := x.rank - x.axis(axis) - operand.rank) < 0:
        raise FusileError(f"{operand.shape} does not fit into {x.shape} from axis {axis} on")
    return operand.reshape(*operand.dims, *[1] * following)


@imports("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor", until=6)
def broadcast_from_axis(site: Site, a: Value, b: Value, *, axis: int | None = None) -> Value:
    return import_as(site, site.node.kind, 7, a, b if axis is None else _placed(b, axis, a))


@imports("PRelu", until=6)
def slope_for_each_channel(site: Site, x: Value, slope: Value) -> Value:
    return import_as(site, "PRelu", 7, x, _placed(slope, 1, x) if slope.rank == 1 < x.rank else slope)


@imports("Selu", until=5)
def selu_with_short_constants(site: Site, x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return import_as(site, "Selu", 6, x, alpha=alpha, gamma=gamma)


@imports("Cast", until=5)
def cast_by_name(site: Site, x: Value, *, to: str | int) -> Value:
    return import_as(site, "Cast", 6, x, to=reader.type_code(to) if isinstance(to, str) else to)


@imports("Concat", until=3)
def concat_channels(site: Site, *parts: Value, axis: int = 1) -> Value:
    return import_as(site, "Concat", 4, *parts, axis=axis)


@imports("Pad", until=1)
def pad_by_paddings(site: Site, x: Value, *, paddings: Ints, value: float = 0, mode: str = "constant") -> Value:
    return import_as(site, "Pad", 2, x, pads=paddings, value=value, mode=mode)


@imports("Tile", until=5)
def tile_one_axis(site: Site, x: Value, tiles: Sizes, axis: int | None = None) -> Value:
    """PyTorch wrote the later form here too, which has no axis."""
    if axis is not None:
        [count] = tiles
        tiles = tuple(count if at == x.axis(axis) else 1 for at in range(x.rank))
    return import_as(site, "Tile", 6, x, from_sizes(tiles))


@imports("Upsample", until=6)
def upsample_image(site: Site, x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Value:
    return import_as(site, "Upsample", 9, x, constant([1, 1, height_scale, width_scale], FLOAT32), mode=mode)


@imports("MeanVarianceNormalization", until=8)
def normalize_by_flags(site: Site, x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    axes = tuple(axis for axis in range(x.rank) if across_channels or axis != 1)
    if normalize_variance:
        return import_as(site, "MeanVarianceNormalization", 9, x, axes=axes)
    return x - import_as(site, "ReduceMean", 1, x, axes=axes)

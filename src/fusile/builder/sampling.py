"""Reading images at places which a tensor gives."""

from fusile.builder.context import Context
from fusile.builder.interpolation import LINEAR, Taps, cubic, floor, sample
from fusile.builder.normalization import per_channel
from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, iota
from fusile.builder.windows import Geometry
from fusile.errors import FusileError
from fusile.ir.dims import Size, maximum, product
from fusile.ir.guards import Guard
from fusile.ir.shape import Dims
from fusile.ops.pointwise import Round

_GRID_FILTERS = {"linear": LINEAR, "cubic": cubic(-0.75)}
_BEYOND_ANY_FILTER = 4


def grid_sample(
    context: Context,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    if mode not in ("nearest", *_GRID_FILTERS) or padding_mode not in ("zeros", "border", "reflection"):
        raise FusileError(f"there is no mode {mode!r} with the padding {padding_mode!r}")
    if x.rank < 3 or grid.rank != x.rank:
        raise FusileError(f"a grid of {grid.shape} does not fit the input {x.shape}")
    context.assume(Guard(grid.dims[0], "==", x.dims[0], "it has {} grids for {} images"))
    context.assume(Guard(grid.dims[-1], "==", x.rank - 2, "the grid has {} coordinates for {} spatial axes"))

    def taps(coordinate: int, size: Size) -> Taps:
        shifted = widened(grid.slice(-1, coordinate, coordinate + 1).squeeze(-1)) + 1
        position = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        if padding_mode != "reflection":  # so that an infinite position has finite weights
            position = position.at_least(-_BEYOND_ANY_FILTER).at_most(size + _BEYOND_ANY_FILTER)
        if mode == "nearest":
            found = Taps(apply(Round(), position).unsqueeze(0), position.like(1))
        else:
            found = _GRID_FILTERS[mode].taps(position)
        return _reflected(found, size, align_corners) if padding_mode == "reflection" else found

    innermost_first = [taps(coordinate, size) for coordinate, size in enumerate(reversed(x.dims[2:]))]
    images = x.move_axis(1, -1)
    return sample(images, innermost_first[::-1], zero_outside=padding_mode == "zeros").astype(x.dtype).move_axis(-1, 1)


def _reflected(taps: Taps, size: Size, align_corners: int) -> Taps:
    """The mirrors stand on the centres of the outermost pixels, or else on their outer edges."""
    period = taps.place.like(maximum(2 * size - 2, 1) if align_corners else 2 * size)
    phase = taps.place - floor(taps.place / period) * period
    return Taps(phase.at_most((period if align_corners else period - 1) - phase), taps.weight)


def affine_grid(context: Context, theta: Value, size: Dims, *, align_corners: int = 0) -> Value:
    rank = len(size) - 2
    if rank < 1 or theta.rank != 3:
        raise FusileError(f"matrices of {theta.shape} do not fit the size {list(size)}")
    context.assume(Guard(theta.dims[1], "==", rank, "its matrices have {} rows for {} spatial axes"))
    context.assume(Guard(theta.dims[2], "==", rank + 1, "its matrices have {} columns, not {}"))
    wide = widened(theta)

    def column(index: int) -> Value:
        return wide.slice(2, index, index + 1).reshape(theta.dims[0], *[1] * rank, rank)

    grid = column(rank)
    for axis, length in enumerate(size[2:]):
        doubled = 2 * iota(length).astype(wide.dtype)
        line = (doubled / maximum(length - 1, 1) if align_corners else (doubled + 1) / length) - 1
        grid = grid + line.reshape(length, *[1] * (rank - axis)) * column(rank - 1 - axis)
    return grid.astype(theta.dtype)


def deformable_convolution(
    context: Context,
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None,
    mask: Value | None,
    at: Geometry,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    """Samples the input under each tap, and multiplies those columns by the weights."""
    (batch, channels, *spatial), (filters, _, *window), rank = x.dims, weights.dims, x.rank - 2
    for given, count in zip(offset.dims[2:], at.positions, strict=True):
        context.assume(Guard(given, "==", count, "it has offsets for {} positions on an axis that has {}"))
    images = widened(x).reshape(batch * offset_group, channels // offset_group, *spatial).move_axis(1, -1)
    offsets = widened(offset).reshape(images.dims[0], *window, rank, *at.positions)

    taps = []
    for axis in range(rank):
        under_window = at.places(axis).transpose(1, 0).astype(offsets.dtype)
        under_window = under_window.unsqueeze(*(other for other in range(2 * rank) if other % rank != axis))
        taps.append(LINEAR.taps(under_window + offsets.slice(1 + rank, axis, axis + 1).squeeze(1 + rank)))
    columns = sample(images, taps, zero_outside=True)
    if mask is not None:
        columns = columns * widened(mask).reshape(*columns.dims[:-1], 1)

    depth = channels // group * product(window)
    columns = columns.move_axis(-1, 1).reshape(batch, group, depth, product(at.positions))
    y = (widened(weights).reshape(group, filters // group, depth) @ columns).reshape(batch, filters, *at.positions)
    return (y if bias is None else y + per_channel(bias, y)).astype(x.dtype)

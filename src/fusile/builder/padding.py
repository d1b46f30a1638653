"""Extending or cropping the ends of axes."""

from collections.abc import Callable, Mapping

from fusile.builder.context import Context
from fusile.builder.indexing import is_negative
from fusile.builder.value import Value, apply, concat, constant, iota
from fusile.errors import FusileError
from fusile.ir.dims import Size, at_most, maximum, minimum
from fusile.ir.dtypes import STRING
from fusile.ir.guards import Guard
from fusile.ops.pointwise import Remainder


def blank(like: Value) -> Value:
    """Zero, or what stands for it in the type of `like`."""
    return constant("" if like.dtype == STRING else 0, like.dtype)


def _wrapped(places: Value, size: Size) -> Value:
    """A negative remainder is as good, since an index may count from the end."""
    return apply(Remainder(), places, places.like(size))


def _reflected(places: Value, size: Size) -> Value:
    period = maximum(2 * size - 2, 1)
    phase = _wrapped(abs(places), period)
    return phase.at_most(places.like(period) - phase)


# For each mode, the indices that stand in for places outside an axis of some size.
_STAND_INS: dict[str, Callable[[Value, Size], Value]] = {
    "edge": lambda places, size: places.at_most(size - 1).at_least(0),
    "reflect": _reflected,
    "wrap": _wrapped,
}


def _extended(x: Value, axis: int, before: Size, after: Size, mode: str, fill: Value | None) -> Value:
    """For amounts that are not negative."""

    def border(first: Size, count: Size) -> list[Value]:
        if count == 0:
            return []
        if mode != "constant":
            return [x.gather(_STAND_INS[mode](iota(count) + first, x.dims[axis]), axis)]
        return [(fill or blank(x)).broadcast(*x.dims[:axis], count, *x.dims[axis + 1 :])]

    parts = [*border(-before, before), x, *border(x.dims[axis], after)]
    return concat(parts, axis) if len(parts) > 1 else x


def pad_axis(
    x: Value, axis: int, before: Size, after: Size, mode: str = "constant", fill: Value | None = None
) -> Value:
    """Negative amounts crop, and they do so first. `fill` is a scalar, by default blank."""
    size = x.dims[axis]
    if at_most(0, before) and at_most(0, after):
        return _extended(x, axis, before, after, mode, fill)
    if at_most(before, 0) and at_most(after, 0):
        return x.slice(axis, -before, size + after)
    start = minimum(maximum(-before, 0), size)
    kept = x.slice(axis, start, maximum(size + minimum(after, 0), start))
    # One border is what the rest leaves of the length, so that the parts add up to a plain size.
    room = before + size + after - kept.dims[axis]
    lead = 0 if at_most(before, 0) else room if at_most(after, 0) else minimum(maximum(before, 0), room)
    return _extended(kept, axis, lead, room - lead, mode, fill)


def pad(
    context: Context,
    x: Value,
    amounts: Mapping[int, tuple[Size, Size]],
    mode: str = "constant",
    fill: Value | None = None,
) -> Value:
    """`amounts` has the padding before and after each of some axes."""
    if mode != "constant" and mode not in _STAND_INS:
        raise FusileError(f"the mode must be constant, {', '.join(_STAND_INS)}, not {mode!r}")
    # The innermost axis goes first, so that the later joins move long runs.
    for axis, (before, after) in sorted(amounts.items(), reverse=True):
        if is_negative(context, before) == is_negative(context, after) == 0:
            x = _extended(x, axis, before, after, mode, fill)
        else:
            context.assume(
                Guard(-before - after, "<=", x.dims[axis], f"it cuts {{}} of the {{}} elements on axis {axis}")
            )
            x = pad_axis(x, axis, before, after, mode, fill)
    return x

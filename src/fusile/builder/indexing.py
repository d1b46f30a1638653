"""Picking, cutting and joining parts of tensors, with indices that may count from the end."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from fusile.builder.context import Context
from fusile.builder.value import Value, concat, from_sizes
from fusile.errors import FusileError
from fusile.ir.dims import Size, at_most, maximum, minimum, typical
from fusile.ir.guards import Guard
from fusile.ir.op import normalize_axis
from fusile.ops.indexing import check_index_type

_ENDLESS = 2**31 - 1  # exporters spell "to the end" as the largest int32 or int64
_TINY, _SMALL = 2, 32


def join(context: Context, parts: Sequence[Value], axis: int) -> Value:
    """An operand that is empty on the axis may have any other sizes. PyTorch even joins an empty vector to anything."""
    rank = max(part.rank for part in parts)
    axis = normalize_axis(axis, rank)
    lengths = [part.dims[axis] if part.rank == rank else part.dims[0] if part.rank == 1 else 1 for part in parts]
    empty = [length == 0 for length in lengths]
    if _clash([part for part, absent in zip(parts, empty, strict=True) if not absent], axis):
        empty = [not at_most(1, length) and bool(context.constant(from_sizes(length).equals(0))) for length in lengths]
    filled = [part for part, absent in zip(parts, empty, strict=True) if not absent]
    return concat(filled or [next(part for part in parts if part.rank == rank)], axis)


def _clash(parts: list[Value], axis: int) -> bool:
    """Whether they cannot be joined in any call."""
    if len({part.rank for part in parts}) > 1:
        return True
    sizes = (set(column) for at, column in enumerate(zip(*(part.dims for part in parts), strict=True)) if at != axis)
    return any(Guard(a, "==", b).verdict() is False for column in sizes for a, b in pairwise(sorted(column, key=str)))


def split(x: Value, axis: int, *lengths: Size) -> list[Value]:
    return [x.slice(axis, start, end) for start, end in pairwise(accumulate([0, *lengths]))]


def unstack(x: Value, axis: int, count: int) -> list[Value]:
    x = x.reshape(*x.dims[:axis], count, *x.dims[axis + 1 :])
    return [part.squeeze(axis) for part in split(x, axis, *[1] * count)]


def gather(context: Context, data: Value, indices: Value, *, axis: int = 0) -> Value:
    """One index that is known as a size makes a view."""
    check_index_type(indices.shape)
    if indices.sizes is None or indices.sizes.size != 1:
        return data.gather(indices, axis)
    axis, index = data.axis(axis), indices.sizes.item()
    size = data.dims[axis]
    context.assume(Guard(-size, "<=", index, f"index {{1}} is outside axis {axis}, whose first index is {{0}}"))
    context.assume(Guard(index, "<=", size - 1, f"index {{}} is outside axis {axis}, whose last index is {{}}"))
    index += size * is_negative(context, index)
    return data.slice(axis, index, index + 1).reshape(*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :])


def is_negative(context: Context, index: Size) -> Size:
    """1 or 0. The sign of `n - 1` or `1 - n` is guessed, which keeps sizes plain and is wrong only for a tiny `n`."""
    if at_most(index, -1):
        return 1
    if at_most(0, index):
        return 0
    if _outgrows_zero(index) and context.guess(Guard(0, "<=", index)):
        return 0
    if _outgrows_zero(-index) and context.guess(Guard(index, "<=", -1)):
        return 1
    return minimum(maximum(-index, 0), 1)


def _outgrows_zero(size: Size) -> bool:
    """Like `n - 1`; unlike `n - 512`, which starts far below, and `n % 4 - 1`, which keeps coming back."""
    return at_most(-_TINY, size) and typical(size) > _TINY and not at_most(size, _SMALL)


def _clamped(context: Context, index: Size, size: Size, shift: int = 0) -> Size:
    """`index` counted from the front, plus a `shift` of 0 or 1, and then held between 0 and `size`."""
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(size, int):
        return size if index > 0 else 0
    negative = is_negative(context, index)
    place = index + size * negative + shift
    if place in (0, size):  # a size such as `2 * n - 1` is not negative, although that cannot be proved
        return place
    place = place if negative == 0 else maximum(place, 0)
    return place if negative == 1 else minimum(place, size)


def _sole_place(context: Context, start: Size, end: Size, size: Size) -> Size | None:
    """Where a forward slice of one element lies, on the guess that it is there: only a plain 1 broadcasts."""
    if not (at_most(_ENDLESS, end) if start == -1 else end == start + 1):
        return None
    place = start + size * (negative := is_negative(context, start))
    guards = [Guard(0, "<=", place), Guard(place + 1, "<=", size)]
    if negative == 1 and start != -1:
        guards.append(Guard(end, "<=", -1))  # an end of 0 is the front
    return place if negative in (0, 1) and context.guess(*guards) else None


def slice_axis(context: Context, x: Value, axis: int, start: Size, end: Size, step: int = 1) -> Value:
    """Both ends may count from the end, and may lie outside the axis."""
    size = x.dims[axis]
    if step == 0:
        raise FusileError("a step cannot be 0")
    if step > 0 and (place := _sole_place(context, start, end, size)) is not None:
        return x.slice(axis, place, place + 1)
    if step > 0:
        start, end = _clamped(context, start, size), _clamped(context, end, size)
    else:
        x = x.reverse(axis)
        start = size - minimum(maximum(_clamped(context, start, size, shift=1), 1), size)
        end = size - _clamped(context, end, size, shift=1)
    return x.slice(axis, start, end if start == 0 or end == size else maximum(start, end), min(abs(step), _ENDLESS))

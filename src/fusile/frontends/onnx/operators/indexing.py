"""Operators that pick and join parts of tensors."""

from itertools import accumulate, pairwise

from fusile.builder.value import Value, concat, from_sizes
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Ints, Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, at_most, ceil_divide, maximum, minimum, typical
from fusile.ir.guards import Guard
from fusile.ir.op import normalize_axes, normalize_axis
from fusile.ops.indexing import check_index_type

_ENDLESS = 2**31 - 1  # exporters spell "to the end" as the largest int32 or int64
_TINY, _SMALL = 2, 32


@imports("Concat")
def concat_(site: Site, *parts: Value, axis: int) -> Value:
    """An operand that is empty on the axis may have any other sizes. PyTorch even joins an empty vector to anything."""
    rank = max(part.rank for part in parts)
    axis = normalize_axis(axis, rank)
    lengths = [part.dims[axis] if part.rank == rank else part.dims[0] if part.rank == 1 else 1 for part in parts]
    empty = [length == 0 for length in lengths]
    if _clash([part for part, absent in zip(parts, empty, strict=True) if not absent], axis):
        empty = [not at_most(1, length) and bool(site.constant(from_sizes(length).equals(0))) for length in lengths]
    filled = [part for part, absent in zip(parts, empty, strict=True) if not absent]
    return concat(filled or [next(part for part in parts if part.rank == rank)], axis)


def _clash(parts: list[Value], axis: int) -> bool:
    """Whether they cannot be joined in any call."""
    if len({part.rank for part in parts}) > 1:
        return True
    sizes = (set(column) for at, column in enumerate(zip(*(part.dims for part in parts), strict=True)) if at != axis)
    return any(Guard(a, "==", b).verdict() is False for column in sizes for a, b in pairwise(sorted(column, key=str)))


@imports("Split")
def split_(site: Site, x: Value, split: Sizes = (), *, axis: int = 0, num_outputs: int | None = None) -> list[Value]:
    count, size = len(site.node.outputs), x.dims[x.axis(axis)]
    if (parts := len(split) or num_outputs or count) != count:
        raise FusileError(f"it has {count} outputs for {parts} parts")
    if num_outputs and not split:
        ends = [*(minimum(ceil_divide(size, count) * part, size) for part in range(1, count)), size]
    else:
        ends = list(accumulate(split or [size // count] * count))
        site.assume(Guard(ends[-1], "==", size, f"the parts add up to {{}}, but axis {axis} has size {{}}"))
    return [x.slice(axis, start, end) for start, end in pairwise([0, *ends])]


@imports("Gather")
def gather(site: Site, data: Value, indices: Value, *, axis: int = 0) -> Value:
    check_index_type(indices.shape)
    if indices.sizes is None or indices.sizes.size != 1:
        return data.gather(indices, axis)
    axis, index = data.axis(axis), indices.sizes.item()
    size = data.dims[axis]
    site.assume(Guard(-size, "<=", index, f"index {{1}} is outside axis {axis}, whose first index is {{0}}"))
    site.assume(Guard(index, "<=", size - 1, f"index {{}} is outside axis {axis}, whose last index is {{}}"))
    index += size * is_negative(site, index)
    return data.slice(axis, index, index + 1).reshape(*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :])


def is_negative(site: Site, index: Size) -> Size:
    """1 or 0. The sign of `n - 1` or `1 - n` is guessed, which keeps sizes plain and is wrong only for a tiny `n`."""
    if at_most(index, -1):
        return 1
    if at_most(0, index):
        return 0
    if _outgrows_zero(index) and site.guess(Guard(0, "<=", index)):
        return 0
    if _outgrows_zero(-index) and site.guess(Guard(index, "<=", -1)):
        return 1
    return minimum(maximum(-index, 0), 1)


def _outgrows_zero(size: Size) -> bool:
    """Like `n - 1`; unlike `n - 512`, which starts far below, and `n % 4 - 1`, which keeps coming back."""
    return at_most(-_TINY, size) and typical(size) > _TINY and not at_most(size, _SMALL)


def _clamped(site: Site, index: Size, size: Size, shift: int = 0) -> Size:
    """`index` counted from the front, plus a `shift` of 0 or 1, and then held between 0 and `size`."""
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(size, int):
        return size if index > 0 else 0
    negative = is_negative(site, index)
    place = index + size * negative + shift
    if place in (0, size):  # a size such as `2 * n - 1` is not negative, although that cannot be proved
        return place
    place = place if negative == 0 else maximum(place, 0)
    return place if negative == 1 else minimum(place, size)


def _sole_place(site: Site, start: Size, end: Size, size: Size) -> Size | None:
    """Where a forward slice of one element lies, on the guess that it is there: only a plain 1 broadcasts."""
    if not (at_most(_ENDLESS, end) if start == -1 else end == start + 1):
        return None
    place = start + size * (negative := is_negative(site, start))
    guards = [Guard(0, "<=", place), Guard(place + 1, "<=", size)]
    if negative == 1 and start != -1:
        guards.append(Guard(end, "<=", -1))  # an end of 0 is the front
    return place if negative in (0, 1) and site.guess(*guards) else None


@imports("Slice")
def slice_(
    site: Site, x: Value, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise FusileError("it needs one start, end and step for each axis")
    for axis, start, end, step in zip(normalize_axes(axes, x.rank), starts, ends, steps, strict=True):
        size = x.dims[axis]
        if step == 0:
            raise FusileError("a step cannot be 0")
        if step > 0 and (place := _sole_place(site, start, end, size)) is not None:
            x = x.slice(axis, place, place + 1)
            continue
        if step > 0:
            start, end = _clamped(site, start, size), _clamped(site, end, size)
        else:
            x = x.reverse(axis)
            start = size - minimum(maximum(_clamped(site, start, size, shift=1), 1), size)
            end = size - _clamped(site, end, size, shift=1)
        x = x.slice(axis, start, end if start == 0 or end == size else maximum(start, end), min(abs(step), _ENDLESS))
    return x

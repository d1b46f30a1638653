"""Operators that pick and join parts of tensors."""

from itertools import accumulate, pairwise

from fusile.errors import FusileError
from fusile.frontend.registry import Ints, Sizes, imports
from fusile.frontend.site import Site
from fusile.frontend.value import Value, concat
from fusile.ir.dims import Size, at_most, ceil_divide, maximum, minimum
from fusile.ir.guards import Guard

_ENDLESS = 2**31 - 1  # exporters spell "to the end" as the largest int32 or int64


@imports("Concat")
def concat_(*parts: Value, axis: int) -> Value:
    filled = [part for part in parts if part.dims != (0,)] or parts[:1]  # PyTorch joins empty vectors to anything
    return concat(filled, axis)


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
    size = data.dims[data.axis(axis)]
    if indices.rank or indices.sizes is None:
        return data.gather(indices, axis)
    index = indices.sizes.item()
    complaint = f"index {index} is outside axis {axis}"
    index = _from_front(site, index, size)
    site.assume(Guard(0, "<=", index, complaint))
    site.assume(Guard(index + 1, "<=", size, complaint + ", which has size {1}"))
    return data.slice(axis, index, index + 1).squeeze(axis)


def _from_front(site: Site, index: Size, size: Size) -> Size:
    """A negative index counts from the end. If the sign is open, this guesses from the symbols' factors."""
    if at_most(index, -1):
        return index + size
    if at_most(index, 0) and index != 0:
        site.assume(Guard(index, "<=", -1))
        return index + size
    site.assume(Guard(0, "<=", index))
    return index


def _clamped(site: Site, index: Size, size: Size, shift: int = 0) -> Size:
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(size, int):
        return size if index > 0 else 0
    return minimum(maximum(_from_front(site, index, size) + shift, 0), size)


@imports("Slice")
def slice_(
    site: Site, x: Value, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.dims[x.axis(axis)]
        if step == 0:
            raise FusileError("a step cannot be 0")
        if isinstance(start, int) and step > 0 and (end == start + 1 != 0 or (start == -1 and at_most(_ENDLESS, end))):
            # A single element is likely to be there, and only a plain 1 broadcasts.
            first = _from_front(site, start, size)
            if Guard(max(start + 1, -start), "<=", size).verdict() is not False:
                x = x.slice(axis, first, first + 1)
                continue
        if step > 0:
            start, end = _clamped(site, start, size), _clamped(site, end, size)
        else:
            x = x.reverse(axis)
            start = size - minimum(maximum(_clamped(site, start, size, shift=1), 1), size)
            end = size - _clamped(site, end, size, shift=1)
        x = x.slice(axis, start, maximum(start, end), min(abs(step), _ENDLESS))
    return x

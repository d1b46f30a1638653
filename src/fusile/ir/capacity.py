"""Refusing tensors that are too large, before any memory is asked for.

Linux grants more memory than it has, and kills the process that goes on to use it.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from fusile.errors import FusileError
from fusile.ir.dims import value_of
from fusile.ir.shape import Shape

MAX_RANK = 64  # NumPy's
MAX_BYTES = 1 << 60  # offsets, and sums of a few, stay within int64

_FITS_ANYWHERE = 1 << 26  # bytes
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@cache
def memory_limit() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such controller, or the word "max"
            limits.append(int(path.read_text()))
    return min(limits)


def check_addressable(shape: Shape) -> None:
    """This binds views and empty tensors too, although they take no memory."""
    if shape.rank > MAX_RANK:
        raise FusileError(f"a tensor has at most {MAX_RANK} axes, not {shape.rank}")
    _check_span(shape, shape.dims)


def bytes_at(shape: Shape, sizes: Mapping[str, int]) -> int:
    """The memory that the elements take at these sizes, at which they must be addressable."""
    dims = [value_of(dim, sizes) for dim in shape.dims]
    _check_span(shape, dims)
    return math.prod(dims) * shape.dtype.itemsize


def _check_span(shape: Shape, dims: Iterable[object]) -> None:
    known = [dim for dim in dims if isinstance(dim, int) and dim]
    if math.prod(known) * shape.dtype.itemsize > MAX_BYTES:
        raise FusileError(f"{' x '.join(map(str, known))} elements of {shape.dtype} are too large for any memory")


def check_memory(needed: int) -> None:
    if needed > _FITS_ANYWHERE and needed > memory_limit():
        raise FusileError(f"there is not enough memory for {needed:,} bytes; this process can have {memory_limit():,}")


def room_beside(taken: int) -> int:
    """The most bytes that `check_memory` lets pass beside these."""
    return max(_FITS_ANYWHERE, memory_limit()) - taken

"""Memory for weights and arenas."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np

from fusile.ir.dtypes import UINT8, Array

MAPPED_TABLE_BYTES = 1 << 30  # from here on a table is left in its file, so that only the rows in use take memory
_MAPPED_FROM = 1 << 16  # bytes


def aligned_bytes(count: int, alignment: int = 128) -> Array:
    """NumPy asks for huge pages by itself when an array is large."""
    memory = np.empty(count + alignment, UINT8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + count]


def returnable_bytes(count: int) -> Array:
    """Goes back to the system as soon as it is dropped, as a weight is once it has been packed."""
    if count < _MAPPED_FROM:
        return aligned_bytes(count)
    memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, UINT8)


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))

"""Memory for weights and arenas."""

import mmap

import numpy as np

from fusile.ir.dtypes import UINT8, Array

_MAPPED_FROM = 1 << 16  # bytes


def aligned_bytes(count: int, alignment: int = 128) -> Array:
    """NumPy asks for huge pages by itself when an array is large."""
    memory = np.empty(count + alignment, UINT8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + count]


def returnable_bytes(count: int) -> Array:
    """The C library's heap would keep what is freed, and so a model's weights beside their packed copies."""
    if count < _MAPPED_FROM:
        return aligned_bytes(count)
    return np.frombuffer(mmap.mmap(-1, count, access=mmap.ACCESS_COPY), UINT8)

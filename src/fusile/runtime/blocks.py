"""Memory for weights and arenas."""

import numpy as np

from fusile.ir.dtypes import UINT8, Array


def aligned_bytes(count: int, alignment: int = 128) -> Array:
    """NumPy asks for huge pages by itself when an array is large."""
    memory = np.empty(count + alignment, UINT8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + count]

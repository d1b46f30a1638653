"""Memory for weights and arenas."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from fusile.ir.dtypes import UINT8, Array

HUGE_PAGE = 1 << 21  # bytes
MAPPED_TABLE_BYTES = 1 << 30  # from here on a table is left in its file, so that only the rows in use take memory
_MAPPED_FROM = 1 << 16  # bytes
_MOSTLY = 0.8
_MOST_CHURN = 31 << 20  # bytes; glibc ignores a block of more than 32 MiB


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


def mapped_in_huge_pages(descriptor: int) -> Array | None:
    """A file's own pages, which take no time to copy. None unless most are huge: small ones slow kernels down."""
    if sys.platform != "linux":
        return None
    with suppress(OSError, LookupError):  # a kernel may have no huge pages for files
        before, memory = _huge_file_bytes(), mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::HUGE_PAGE]  # a read maps the page
        if _huge_file_bytes() - before >= _MOSTLY * len(memory):
            return np.frombuffer(memory, UINT8)
    return None


def _huge_file_bytes() -> int:
    return int(re.findall(r"FilePmdMapped:\s*(\d+) kB", Path("/proc/self/smaps_rollup").read_text())[0]) << 10


def expect_churn(count: int) -> None:
    """Each call will allocate this many bytes, and its caller free them.

    glibc would return them to the system each time, and every page would fault again. It stops doing so for amounts up
    to the largest block that has been freed (see mallopt(3)), so this frees one, untouched.
    """
    np.empty(min(count, _MOST_CHURN), UINT8)


def return_freed_memory() -> None:
    """glibc keeps the holes in its heap until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))

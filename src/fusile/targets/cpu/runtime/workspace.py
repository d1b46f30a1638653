"""The frame and the memory of one call at a time, kept for the next."""

import ctypes
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusile.ir.dims import value_of
from fusile.ir.dtypes import INT64, Array
from fusile.ir.shape import Shape
from fusile.runtime.blocks import aligned_bytes
from fusile.runtime.schedule import Location, Schedule
from fusile.targets.cpu.codegen.jit import Library
from fusile.targets.cpu.runtime import frame as words
from fusile.targets.cpu.runtime.frame import LINE, region_word
from fusile.targets.cpu.runtime.pool import MAX_WORKERS, pool_address

# NumPy's C interface fixes the data pointer right behind the object's header.
_DATA_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def address_of(array: Array) -> int:
    """`array.ctypes.data`, at a fraction of the cost, which counts for a small model."""
    address: int = _DATA_FIELDS[id(array) // 8]
    return address


class Image(NamedTuple):
    """What a schedule has been compiled to, beside its machine code."""

    run: str  # the names of two functions
    free: str
    table: Array
    frame: Array  # with the constants in their slots
    symbols: dict[str, int]  # their slots, by name
    kernels: dict[str, int]


class Threads(NamedTuple):
    seats: int  # that one call may use
    cores: int


@dataclass
class _Memory:
    """Lends NumPy an address, and keeps its owner alive."""

    __array_interface__: dict[str, object]
    owner: object


class Workspace:
    def __init__(self, schedule: Schedule, image: Image, library: Library, threads: Threads) -> None:
        seats = -(-len(image.frame) // LINE) * LINE
        frame = aligned_bytes(8 * (seats + threads.seats * LINE)).view(INT64)
        frame[:], frame[: len(image.frame)] = 0, image.frame
        self.frame, self.address, self._symbols = frame.data, address_of(frame), image.symbols
        self.sizes: Mapping[str, int] | None = None
        """Those of the last call, which the frame still holds."""
        frame[words.TABLE], frame[words.SEATS] = address_of(image.table), self.address + 8 * seats
        frame[words.THREADS], frame[words.WORKERS] = threads.seats, min(threads.cores - 1, MAX_WORKERS)
        frame[words.POOL] = pool_address()
        for name, slot in image.kernels.items():
            self.frame[slot] = library.address(name)
        for at, region in schedule.literals:
            self.frame[region_word(region)] = address_of(at.op.evaluate())
        weakref.finalize(self, _free, library, image.free, frame, schedule.regions).atexit = False

    def interrupt(self) -> None:
        self.frame[words.TRACING] = 1

    def bind(self, name: str, size: int) -> None:
        self.frame[self._symbols[name]] = size

    def known_sizes(self) -> dict[str, int]:
        return {name: self.frame[slot] for name, slot in self._symbols.items()}

    def view(self, location: Location, shape: Shape, sizes: Mapping[str, int]) -> Array:
        dims = tuple([value_of(dim, sizes) for dim in shape.dims])
        if 0 in dims:
            return np.empty(dims, shape.dtype)
        size = shape.dtype.itemsize
        interface = {
            "data": (self.frame[region_word(location.region)] + value_of(location.offset, sizes), False),
            "shape": dims,
            "strides": tuple([value_of(stride, sizes) * size for stride in shape.strides]),
            "typestr": f"|V{size}",  # NumPy has no letters for bfloat16 and its kin
            "version": 3,
        }
        return np.asarray(_Memory(interface, self)).view(shape.dtype)


def _free(library: Library, name: str, frame: Array, regions: int) -> None:
    library.function(name, 2)(address_of(frame), regions)

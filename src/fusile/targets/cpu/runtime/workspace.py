"""The frame and the memory of one call at a time, kept for the next."""

import ctypes
from collections.abc import Mapping

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import INT64, Array
from fusile.ir.module import Instruction
from fusile.runtime.blocks import aligned_bytes
from fusile.targets.cpu.codegen.kernel import FRAME_REGIONS

_DATA_FIELD = object.__basicsize__  # NumPy's C interface fixes the data pointer right behind the object's header
_read_word = ctypes.c_ssize_t.from_address


def address_of(array: Array) -> int:
    """`array.ctypes.data`, at a fifth of the cost, which counts for a small model."""
    return _read_word(id(array) + _DATA_FIELD).value


class Workspace:
    def __init__(self, regions: Mapping[Instruction, int]) -> None:
        words = np.zeros(FRAME_REGIONS + len(regions), INT64)
        self.frame, self.frame_address = words.data, address_of(words)
        self.prepared_for: object = None
        """Whoever last set up the arenas and `scratch`, and so need not again."""
        self.scratch = 0
        self._blocks: dict[object, tuple[Array, int]] = {}
        for at, region in regions.items():
            if isinstance(at.op, Literal):
                self.frame[FRAME_REGIONS + region] = address_of(at.op.data)

    def block(self, owner: object, size: int) -> tuple[Array, int]:
        """At least `size` bytes, and their address. Room to grow saves a new block at each slightly larger size."""
        if (found := self._blocks.get(owner)) is None or len(found[0]) < size:
            memory = aligned_bytes(size + size // 2)
            found = self._blocks[owner] = memory, address_of(memory)
        return found

"""The file of weights: a header that ties it to one library, and then each literal as the kernels read it."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import xxhash

from fusile.ir.dtypes import UINT8, Array
from fusile.runtime.blocks import HUGE_PAGE
from fusile.targets.cpu.codegen.kernel import CACHE_LINE

MAGIC = b"\x89FUSILEW"


class Weights:
    def __init__(self, literals: Sequence[Array], code: Sequence[str]) -> None:
        """`code` names the functions that read them. Literals with equal bytes share a place."""
        self._parts: dict[bytes, tuple[int, Array]] = {}
        self.size, self.offsets = CACHE_LINE, []
        identity = xxhash.xxh3_128(" ".join(code).encode())
        for literal in literals:
            data = np.ravel(literal).view(UINT8)
            identity.update(digest := xxhash.xxh3_128_digest(data.data))
            if digest not in self._parts:
                self._parts[digest] = self.size, data
                self.size += data.size + -data.size % CACHE_LINE
            self.offsets.append(self._parts[digest][0])
        self.header = MAGIC + identity.digest()

    def write(self, file: BinaryIO) -> None:
        """In whole huge pages, since Linux then keeps the file in such, and kernels read it sooner."""
        pending = bytearray(self.header.ljust(CACHE_LINE, b"\0"))
        for _, data in self._parts.values():
            for start in range(0, data.size, HUGE_PAGE):
                pending += data[start : start + HUGE_PAGE].data
                if len(pending) >= HUGE_PAGE:
                    file.write(pending[:HUGE_PAGE])
                    del pending[:HUGE_PAGE]
            pending += bytes(-data.size % CACHE_LINE)
        file.write(pending)

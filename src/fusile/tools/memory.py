"""How well a module's memory is planned."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from fusile.ir.builtins import Allocate, Place
from fusile.ir.dims import value_of
from fusile.ir.module import Module
from fusile.passes.memory.aliases import Aliases


@dataclass(frozen=True)
class MemoryUse:
    arena_bytes: int
    peak_live_bytes: int  # the largest sum of buffers that are live together: no plan needs less


def memory_use(module: Module, sizes: Mapping[str, int]) -> MemoryUse:
    aliases = Aliases.of(module)
    arena, changes = 0, Counter[int]()
    for at, index in aliases.place.items():
        if isinstance(at.op, Allocate):
            arena += value_of(at.shape.bytes, sizes)
        elif isinstance(at.op, Place):
            changes[index] += (size := value_of(at.shape.bytes, sizes))
            changes[aliases.last_read(at) + 1] -= size
    return MemoryUse(arena, max(accumulate(changes[index] for index in sorted(changes)), default=0))

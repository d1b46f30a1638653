"""What kernels and plans need to know of a GPU."""

import os
from dataclasses import dataclass

from fusile.errors import FusileError

MECHANISMS = ("overlap", "prefetch", "tickets", "graphs")
"""They only add speed, and Triton's interpreter cannot vouch for them, so each has a switch."""
SWITCH = "FUSILE_GPU_OFF"


def switched_off() -> tuple[str, ...]:
    names = set(os.environ.get(SWITCH, "").replace(",", " ").split())
    if unknown := sorted(names.difference(MECHANISMS)):
        raise FusileError(f"{SWITCH} names {unknown}, but only {list(MECHANISMS)} can be switched off.")
    return tuple(sorted(names))


@dataclass(frozen=True)
class Arch:
    backend: str  # Triton's: "cuda" or "hip"; or "interpreter"
    generation: int | str  # a compute capability such as 90, or a name such as "gfx942"
    warp_size: int
    processors: int
    shared_bytes: int  # the most that one program may use
    card: int = 0  # a compiled kernel is loaded on one card, so each needs its own
    off: tuple[str, ...] = ()  # of MECHANISMS

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    def is_nvidia_from(self, capability: int) -> bool:
        return self.backend == "cuda" and int(self.generation) >= capability

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it still runs, and wait for it inside."""
        return self.is_nvidia_from(90) and "overlap" not in self.off

    @property
    def prefetches(self) -> bool:
        return self.is_nvidia_from(90) and "prefetch" not in self.off

    @property
    def most_stages(self) -> int:
        """How many blocks of a loop's operands can be on their way from memory at once."""
        return 6 if self.backend == "cuda" else 2


INTERPRETER = Arch("interpreter", 0, 32, processors=2, shared_bytes=1 << 18)

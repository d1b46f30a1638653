"""What kernels and plans need to know of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    backend: str  # Triton's: "cuda" or "hip"; or "interpreter"
    generation: int | str  # a compute capability such as 90, or a name such as "gfx942"
    warp_size: int
    processors: int
    shared_bytes: int  # the most that one program may use
    card: int = 0  # a compiled kernel is loaded on one card, so each needs its own

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it still runs, and wait for it inside."""
        return self.backend == "cuda" and int(self.generation) >= 90

    @property
    def most_stages(self) -> int:
        """How many blocks of a loop's operands can be on their way from memory at once."""
        return 6 if self.backend == "cuda" else 2


INTERPRETER = Arch("interpreter", 0, 32, processors=2, shared_bytes=1 << 18)

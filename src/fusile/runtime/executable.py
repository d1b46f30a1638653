"""What the engine needs of a target."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

Launch = Callable[[Sequence[Any]], list[Any]]


class Executable(Protocol):
    """A compiled module."""

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        """A function from inputs of these sizes to new arrays. It may be called from many threads at once."""

"""What the engine needs of a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fusile.ir.module import Instruction, Module


@dataclass(frozen=True)
class Event:
    """An instruction has just run."""

    instruction: Instruction
    sizes: Mapping[str, int]
    seconds: float
    result: Callable[[], Any]  # valid only until the next instruction runs


Tracer = Callable[[Event], None]
Intake = Callable[[Any], Any]
"""Turns a caller's device tensor into a `DeviceArray`, and leaves any other input as it is."""


class Launch(Protocol):
    def __call__(self, arguments: Sequence[Any], tracer: Tracer | None = None) -> list[Any]:
        """The results, as new arrays. With a `tracer`, the instructions run one at a time."""


class Executable(Protocol):
    """A compiled module."""

    module: Module  # as the passes left it

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        """A function from inputs of these sizes to new arrays. It may be called from many threads at once."""

"""What the engine needs of a target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fusile.ir.dtypes import Array
from fusile.ir.module import Instruction, Module
from fusile.runtime.schedule import Schedule


@dataclass(frozen=True)
class Event:
    """An instruction has just run."""

    instruction: Instruction
    sizes: Mapping[str, int]
    seconds: float
    result: Callable[[], Any]  # valid only until the next instruction runs


def together(results: Iterable[Any]) -> Any:
    """A kernel's results as the evaluator has them: one alone, or else a tuple."""
    first, *others = results
    return (first, *others) if others else first


Tracer = Callable[[Event], None]
Destinations = Mapping[int, Array]
"""By their places, arrays that a target may write results into. They overlap neither each other nor an input."""
Intake = Callable[[Any], Any]
"""Turns a caller's device tensor into a `DeviceArray`, and leaves any other input as it is."""


class BoundCall(Protocol):
    def __call__(
        self, arguments: Sequence[Any], tracer: Tracer | None = None, into: Destinations | None = None
    ) -> list[Any]:
        """The results, as new arrays or as those of `into`. With a `tracer`, the instructions run one at a time."""


class Request(NamedTuple):
    """The arguments of a `BoundCall`."""

    values: Sequence[Any]
    tracer: Tracer | None = None
    into: Destinations | None = None


class Executable(Protocol):
    """A compiled module."""

    module: Module  # as the passes left it

    @property
    def schedule(self) -> Schedule | None:
        """None on a target that evaluates the module as it is."""

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""

    def bind(self, sizes: Mapping[str, int]) -> BoundCall:
        """A function from inputs of these sizes to new arrays. It may be called from many threads at once."""


class NativeForm(Protocol):
    """How a target saves its executables, for the same code on the same kind of machine."""

    @property
    def machine(self) -> Sequence[str | int]:
        """All that the code depends on, outside of Fusile."""

    @property
    def threads(self) -> int:
        """The number that the code is planned for. It runs on any."""

    def freeze(self, executable: Executable) -> Any:
        """As data that `records` can write."""

    def thaw(self, frozen: Any) -> Executable: ...


@dataclass(frozen=True)
class Recipe:
    """The options of `compile` that outlast the call. Saved files hold them by name."""

    target: str
    threads: int | None = None
    precision: str | None = None
    donate: tuple[str, ...] = ()
    offload_copy: bool = True
    tune: bool = False


@dataclass(frozen=True)
class Compiler:
    """A target, with its options."""

    recipe: Recipe
    compile: Callable[[Module], Executable]  # consumes the module
    intake: Intake | None
    native: NativeForm | None

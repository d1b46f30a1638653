"""Which class writes the kernel for which operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Walk
from fusile.targets.gpu.planning.plans import Plan


@dataclass
class Writer(ABC):
    """One operator on operands of these shapes. It must be right for any strides."""

    op: Any
    result: Shape  # the first, if there are several
    operands: Sequence[Shape]
    arch: Arch
    tf32: bool
    checks_indices: ClassVar[bool] = False

    @property
    @abstractmethod
    def paths(self) -> Sequence[Sequence[Walk]]:
        """The axes that it walks, grouped by their roles."""

    @abstractmethod
    def plans(self, *extents: Any) -> Sequence[Plan]:
        """Those that are right for paths of these extents, the likeliest first. A symbolic one comes rounded up."""

    @abstractmethod
    def write(self, k: Kernel, plan: Plan, result: Any, *operands: Any) -> None:
        """The results and the operands are `Tensor`s, but an `Anchor`'s result is an `Epilogue`."""


W = TypeVar("W", bound=type[Writer])

WRITERS: dict[type[Op], type[Writer]] = {}


def kernel(*kinds: type[Op]) -> Callable[[W], W]:
    def register(writer: W) -> W:
        WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return register

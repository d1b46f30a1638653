"""The machines that a program can be compiled for. Each is a list of passes and a way to launch their result."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from fusile.errors import FusileError
from fusile.ir.dtypes import BFLOAT16, FLOAT16, DType
from fusile.ir.module import Module
from fusile.progress import report
from fusile.runtime.executable import Executable, Intake, NativeForm

if TYPE_CHECKING:  # the passes are imported only to compile
    from fusile.passes.runner import Pass, PassObserver

TARGETS = ("cpu", "gpu", "ref")
PRECISIONS = ("tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    tune: bool = False
    precision: str | None = None
    offload_copy: bool = True
    validate: bool = False  # check the module after each pass
    observe: PassObserver | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise FusileError(f"There is no precision {self.precision!r}; choose from {list(PRECISIONS)}, or None.")

    @property
    def narrow_type(self) -> DType | None:
        return {"fp16": FLOAT16, "bf16": BFLOAT16}.get(self.precision or "")

    def precision_passes(self) -> list[Pass]:
        from fusile.passes.quantize.lower_precision import lower_precision

        return [] if self.narrow_type is None else [partial(lower_precision, dtype=self.narrow_type)]


@dataclass(frozen=True)
class Limits:
    gflops: float  # in float32, or on a GPU in the precision that was asked for
    gigabytes_per_second: float  # read from memory

    def seconds_for(self, flops: int, bytes_moved: int) -> float:
        return max(flops / self.gflops, bytes_moved / self.gigabytes_per_second) / 1e9


class Target(Protocol):
    options: Options

    @property
    def intake(self) -> Intake | None: ...

    def measure_limits(self) -> Limits | None:
        """What the machine can do right now with this target's threads, where that is known."""

    def passes(self) -> list[Pass]: ...

    def passes_for(self, module: Module) -> list[Pass]:
        """`passes`, unless the user has taken this module part of the way."""

    def load(self, module: Module) -> Executable:
        """Makes runnable what the passes left."""


@runtime_checkable
class SavesCode(Protocol):
    """The engines of any other target compile again when they are loaded."""

    native: NativeForm


def find_target(name: str, options: Options) -> Target:
    if name not in TARGETS:
        raise FusileError(f"There is no target {name!r}; choose from {list(TARGETS)}.")
    target: Target = importlib.import_module(f"{__name__}.{name}").Target(options)
    return target


def target_name(target: Target) -> str:
    return type(target).__module__.removeprefix(f"{__name__}.").partition(".")[0]


def compile_module(target: Target, module: Module) -> Executable:
    """Consumes `module`."""
    from fusile.passes.runner import run_passes

    def observe(name: str, module: Module) -> None:
        report(f"running passes: {name}")
        if target.options.observe:
            target.options.observe(name, module)

    run_passes(module, target.passes_for(module), validate=target.options.validate, observe=observe)
    return target.load(module)

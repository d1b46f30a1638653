"""Running variants of a program on samples, under a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from fusile.api import build_engine
from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.progress import listening
from fusile.runtime.sources import ProgramSource
from fusile.targets import Target
from fusile.tools.quantize.samples import Sample

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

T = TypeVar("T")
Run = Callable[[Sample], list[Any]]


@dataclass(frozen=True)
class Runner:
    target: Target
    bar: "Progress"
    task: "TaskID"

    def compile(self, module: Module, activity: str) -> Run:
        self.bar.update(self.task, description=f"{activity}: compiling", completed=0)
        return build_engine(ProgramSource(Program(module)), self.target).run

    def track(self, items: Sequence[T], activity: str) -> Iterator[T]:
        self.bar.reset(self.task, description=activity, total=len(items))
        for item in items:
            yield item
            self.bar.advance(self.task)


@contextmanager
def running_on(target: Target, show_progress: bool) -> Iterator[Runner]:
    """The bar is on standard error, if that is a terminal or a notebook."""
    from rich.console import Console  # `import fusile` should not pay for it
    from rich.progress import Progress

    console = Console(stderr=True)
    shown = show_progress and (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=not shown) as bar, listening(lambda stage: None):
        yield Runner(target, bar, bar.add_task("reading the model", total=None))

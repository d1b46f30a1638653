"""Running a list of passes."""

from collections.abc import Callable, Iterable
from functools import partial

from fusile.errors import FusileError
from fusile.ir.module import Module
from fusile.ir.validate import InvalidModule
from fusile.ir.validate import validate as validate_module

Pass = Callable[[Module], None]
PassObserver = Callable[[str, Module], None]


class PassFailure(AssertionError):
    """A pass broke the program. That is a bug in the pass."""


def eliminate_dead_code(module: Module) -> None:
    """Drops what no result depends on. Parameters stay."""
    module.remove_unread()


def pass_name(step: Pass) -> str:
    return pass_name(step.func) if isinstance(step, partial) else step.__name__


def run_passes(
    module: Module, passes: Iterable[Pass], *, validate: bool = False, observe: PassObserver | None = None
) -> None:
    """Runs the passes with dead code removed between them. `observe` sees the module after each."""
    eliminate_dead_code(module)
    for step in passes:
        try:
            step(module)
            if validate:
                validate_module(module)
        except InvalidModule as error:
            raise PassFailure(f"The pass {pass_name(step)!r} broke the program: {error}.") from error
        except Exception as error:
            if not isinstance(error, FusileError):
                error.add_note(f"Raised in the pass {pass_name(step)!r}.")
            raise
        eliminate_dead_code(module)
        if observe:
            observe(pass_name(step), module)

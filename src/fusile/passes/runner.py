"""Running a list of passes."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import ParamSpec

from fusile.errors import FusileError
from fusile.ir.module import Module
from fusile.ir.validate import InvalidModule
from fusile.ir.validate import validate as validate_module

Pass = Callable[[Module], None]
PassObserver = Callable[[str, Module], None]
Settings = ParamSpec("Settings")


class PassFailure(AssertionError):
    """A pass broke the program. That is a bug in the pass."""


def takes_module(step: Callable[Settings, None]) -> Callable[Settings, None]:
    """For a pass that users call, who may hand it a whole program."""

    @wraps(step)
    def checked(*arguments: Settings.args, **options: Settings.kwargs) -> None:
        if not isinstance(module := arguments[0] if arguments else options.get("module"), Module):
            raise FusileError(f"{step.__name__} takes a module, such as `program.main`, not a {type(module).__name__}.")
        step(*arguments, **options)

    return checked


@takes_module
def eliminate_dead_code(module: Module) -> None:
    """Drops what no result depends on. Parameters stay."""
    module.remove_unread()


def pass_name(step: Pass) -> str:
    return pass_name(step.func) if isinstance(step, partial) else step.__name__


@takes_module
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

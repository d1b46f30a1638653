"""Telling the user what a long compile is doing: on a terminal in one line that vanishes, and always in the log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from fusile.errors import printable

PATIENCE = 0.5  # seconds; work that ends sooner draws nothing
_DRAW_EVERY, _LOG_EVERY = 0.1, 5.0

_LOG = logging.getLogger("fusile")
_TERMINAL = threading.Lock()  # one line at a time
_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def report(stage: str) -> None:
    """Says what this thread is doing. It is cheap enough to call for each node."""
    if listener := _LISTENER.get():
        listener(stage)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """For a caller that has a display of its own, or wants none."""
    outer = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(outer)


@contextmanager
def reported(activity: str, *, at_once: bool = False) -> Iterator[None]:
    """Shows and logs what is reported meanwhile, unless something listens already.

    Unless it is shown `at_once`, an activity that reports nothing leaves no trace, and no thread animates the line.
    """
    if _LISTENER.get():
        yield
        return
    with ExitStack() as stack:
        line = _Line(activity, stack, animated=at_once)
        stack.enter_context(listening(line.update))
        if at_once:
            line.draw(activity)
        yield
    line.finish()


class _Line:
    def __init__(self, activity: str, stack: ExitStack, animated: bool) -> None:
        self._activity, self._stack, self._animated, self._began = activity, stack, animated, time.monotonic()
        self._next_drawing, self._next_entry = 0.0 if animated else PATIENCE, 0.0
        self._show: Callable[[str], None] | None = None

    def update(self, stage: str) -> None:
        seconds = time.monotonic() - self._began
        if seconds >= self._next_entry:
            self._next_entry = seconds + _LOG_EVERY
            _LOG.info("%s: %s", printable(self._activity), printable(stage))
        if seconds >= self._next_drawing:
            self._next_drawing = 0 if self._animated else seconds + _DRAW_EVERY
            self.draw(f"{self._activity} ({seconds:.0f} s): {stage}")

    def draw(self, text: str) -> None:
        self._show = self._show or _open_line(self._stack, self._animated)
        self._show(printable(text))

    def finish(self) -> None:
        if self._next_entry:
            _LOG.info("%s: done in %.1f s", printable(self._activity), time.monotonic() - self._began)


def _open_line(stack: ExitStack, animated: bool) -> Callable[[str], None]:
    """It leaves `sys.stdout` and `sys.stderr` as they are, since other threads may be using them."""
    from rich.console import Console  # a start from the cache should not pay for it
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    console, spinner = Console(stderr=True, force_jupyter=False), Spinner("dots")
    if _LOG.level > logging.INFO or not console.is_interactive or not _TERMINAL.acquire(blocking=False):
        return lambda text: None
    stack.callback(_TERMINAL.release)
    live = Live(console=console, auto_refresh=animated, transient=True, redirect_stdout=False, redirect_stderr=False)
    stack.enter_context(live)

    def show(text: str) -> None:
        spinner.update(text=Text(text))
        live.update(spinner, refresh=not animated)

    return show

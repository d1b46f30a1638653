"""Ending a call from another thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Watch:
    """Over one call, which runs `check` whenever it is in Python. That ends the call by raising."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check
        self._interrupts: set[Callable[[], None]] = set()

    def reach(self, interrupt: Callable[[], None]) -> None:
        """`interrupt` brings native code back to Python after its present kernel. It must do no harm at any time."""
        self._interrupts.add(interrupt)
        self.check()

    def alert(self) -> None:
        """From any thread, has the call run `check` soon."""
        for interrupt in self._interrupts.copy():
            interrupt()


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def poll() -> None:
    if watch := WATCH.get():
        watch.check()


@contextmanager
def watched(check: Callable[[], None], under_way: set[Watch]) -> Iterator[None]:
    """For the calls that this thread makes meanwhile. Other threads find their watch in `under_way`."""
    under_way.add(watch := Watch(check))
    outer = WATCH.set(watch)
    try:
        check()
        yield
    finally:
        WATCH.reset(outer)
        under_way.remove(watch)

"""Ending a call from another thread."""

from collections.abc import Callable
from contextvars import ContextVar

POLL: ContextVar[Callable[[], None]] = ContextVar("poll", default=lambda: None)
"""A call runs this between its host calls, and some ten times a second within a loop. It ends the call by raising."""

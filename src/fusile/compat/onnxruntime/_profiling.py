"""A session's profile, as ONNX Runtime writes it: Chrome's trace events, in microseconds."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from fusile.errors import FusileError
from fusile.runtime.executable import Event


class Profile:
    def __init__(self, prefix: str, provider: str) -> None:
        self.start_ns = time.time_ns()
        self._path = Path(f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"[:-3] + ".json")
        self._began, self._provider = time.perf_counter(), provider
        self._events: list[dict[str, Any]] = []
        if not self._path.parent.is_dir():
            raise FusileError(f"Cannot write the profile {str(self._path)!r}: there is no such folder.")

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._add("Session", name, time.perf_counter() - began, {})

    def add_kernel(self, event: Event) -> None:
        """A fused kernel goes by the first of its nodes, and lists them all."""
        at = event.instruction
        kind, name = at.origins[0] if at.origins else (at.describe(),) * 2
        details = {"op_name": kind, "provider": self._provider, "nodes": [origin.name for origin in at.origins]}
        self._add("Node", f"{name}_kernel_time", event.seconds, details)

    def _add(self, category: str, name: str, seconds: float, details: dict[str, Any]) -> None:
        """For what has just ended."""
        start = time.perf_counter() - seconds - self._began
        times = {"ph": "X", "ts": round(start * 1e6), "dur": round(seconds * 1e6)}
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": category, "name": name, **times, **thread, "args": details})

    def write(self) -> str:
        try:
            self._path.write_text("[\n" + ",\n".join(map(json.dumps, self._events)) + "\n]\n")
        except OSError as error:
            raise FusileError(f"Cannot write the profile {str(self._path)!r}: {error.strerror}.") from None
        return str(self._path)

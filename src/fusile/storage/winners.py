"""The plans that won when they were timed. They are remembered on disk, a small file each."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from fusile.storage.store import cache_folder

Plan = TypeVar("Plan")

_MARGIN = 0.97  # a rival must beat the likeliest plan by more than the noise


class Contest(Generic[Plan]):
    """The plans are part of its name, so a file that an older Fusile wrote is simply never read."""

    def __init__(self, subject: object, plans: Sequence[Plan]) -> None:
        self.plans = plans
        self.name = hashlib.blake2b(repr((subject, plans)).encode(), digest_size=16).hexdigest()
        self._note = cache_folder() / "tuning" / self.name

    def winner(self) -> Plan | None:
        with suppress(OSError, ValueError, IndexError):
            return self.plans[int(self._note.read_text())]
        return None

    def decide(self, seconds: Sequence[float]) -> Plan:
        best = min(range(len(self.plans)), key=lambda index: seconds[index] * (_MARGIN if index == 0 else 1))
        with suppress(OSError):  # it only saves time
            self._note.parent.mkdir(parents=True, exist_ok=True)
            self._note.write_text(str(best))
        return self.plans[best]

"""A folder of archives that is private to the user and bounded in size. Nothing that goes wrong in it is an error."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from fusile.errors import FusileError
from fusile.storage.archive import PARTIAL, Archive, Writer, superseding

DEFAULT_MEGABYTES = 10_000
_ABANDONED_SECONDS = 3600  # after which a partial file's writer must be dead


def cache_folder() -> Path:
    return Path(os.environ.get("FUSILE_CACHE_DIR") or platformdirs.user_cache_path("fusile")).absolute()


def _is_private(status: os.stat_result) -> bool:
    """Entries hold machine code, so nobody else may have been able to write them."""
    return sys.platform == "win32" or (
        status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


@dataclass(frozen=True)
class Store:
    """An entry never changes: a whole new one takes its name. So neither readers nor writers need a lock."""

    folder: Path
    limit: int  # bytes

    @staticmethod
    def of_user() -> Store | None:
        """None if the user wants none, or if there is no safe place for it."""
        megabytes = os.environ.get("FUSILE_CACHE_MB") or str(DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise FusileError(f"FUSILE_CACHE_MB must be a number of megabytes, or 0 for no cache, not {megabytes!r}.")
        with suppress(OSError):
            if int(megabytes):
                folder = cache_folder() / "engines"
                folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                return Store(folder, int(megabytes) * 10**6) if _is_private(folder.stat()) else None
        return None

    def read(self, name: str) -> Archive | None:
        path = self.folder / name
        with suppress(OSError, FusileError):
            file = path.open("rb")
            if _is_private(os.fstat(file.fileno())):
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(path, ns=(time.time_ns(),) * 2)  # finer than the file system's own clock
                return Archive(file, f"The cache's entry {str(path)!r}", unchanging=True)
            file.close()
        return None

    def write(self, name: str, fill: Callable[[Writer], None]) -> None:
        """With no sync: an entry that a crash leaves unfinished fails its checksums."""
        with suppress(OSError, FusileError), superseding(self.folder / name, 0o600) as file:
            fill(writer := Writer(file))
            writer.finish()
        with suppress(OSError):
            self._trim()

    def discard(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def _trim(self) -> None:
        """Keeps the entries that were used last."""
        entries, total = [], 0
        for entry in os.scandir(self.folder):
            with suppress(OSError):  # another process is trimming too
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        for used, size, name in sorted(entries, reverse=True):
            if total + size > self.limit or (name.endswith(PARTIAL) and time.time() - used > _ABANDONED_SECONDS):
                self.discard(name)
            else:
                total += size

"""The container of a saved file: blobs of bytes, each with a checksum, some of which have names.

    header      64 bytes: magic, version, where the directory begins, and the directory's checksum
    blobs       back to back, each padded with zeros to a multiple of 64 bytes
    directory   JSON, up to the end of the file: each blob's size and checksum, and the named blobs' numbers

Numbers are little-endian, and checksums are XXH3-128. Every byte of the file is under some check.
"""

from __future__ import annotations

import errno
import io
import itertools
import json
import os
import secrets
import stat
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from fusile.errors import FusileError
from fusile.frontends.onnx.wire import LFS_POINTER
from fusile.ir.dtypes import UINT8, Array
from fusile.runtime.blocks import HUGE_PAGE, aligned_bytes, mapped_in_huge_pages, returnable_bytes

MAGIC = b"\x89FUSILE\n"
VERSION = 1
PARTIAL = ".partial"  # the suffix of a file that is being written

_HEADER = struct.Struct("<8sQQ16s24x")
_ALIGNMENT = 64
_PIECE = 1 << 18  # bytes that are read, and then summed while they are in cache
_KEPT_IN_MEMORY = 1 << 20  # bytes, so that a thousand small engines do not use up the process's files
_READERS = 4
_THREADED_FROM = 1 << 24  # bytes


class DamagedFile(FusileError):
    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(f"{subject} is damaged: {cause}. Save or copy it again.")


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`superseding`, for a user's file: a link leads to the new one, which keeps the old one's mode and owner."""
    path = Path(os.path.realpath(path))
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "it is a folder" if stat.S_ISDIR(old.st_mode) else "it is not a regular file")
    with superseding(path, 0o600 if old else 0o666) as file:
        if old:
            _inherit(Path(file.name), old)
        yield file


def _inherit(path: Path, old: os.stat_result) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # a member of the group may hand a file to it, and only root to another user
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(PermissionError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def superseding(path: Path, permissions: int) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._blobs: dict[tuple[int, str], int] = {}
        self.sections: dict[str, int] = {}
        self._waiting = bytearray(_HEADER.size)

    def _write(self, data: bytes | memoryview) -> None:
        """In whole huge pages, which a file system may then cache as such."""
        rest = memoryview(data)
        if len(rest) >= (room := HUGE_PAGE - len(self._waiting)):
            self._waiting += rest[:room]
            end = len(rest) - (len(rest) - room) % HUGE_PAGE
            self._file.writelines([self._waiting, rest[room:end]])
            self._waiting, rest = bytearray(), rest[end:]
        self._waiting += rest

    def add(self, data: bytes | memoryview) -> int:
        """The blob's number. Equal blobs are stored once."""
        padding, checksum = bytes(_padded(len(data)) - len(data)), xxhash.xxh3_128(data)
        checksum.update(padding)
        if (key := (len(data), checksum.hexdigest())) not in self._blobs:
            self._write(data)
            self._write(padding)
        return self._blobs.setdefault(key, len(self._blobs))

    @property
    def directory(self) -> bytes:
        return json.dumps({"blobs": list(self._blobs), "sections": self.sections}).encode()

    def finish(self) -> None:
        directory, start = self.directory, self._file.tell() + len(self._waiting)
        self._file.write(self._waiting + directory)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, start, xxhash.xxh3_128_digest(directory)))
        self._file.flush()


class Archive:
    """It keeps its file open, and so outlives the file's name. Whatever is read is checked."""

    def __init__(self, file: BinaryIO, subject: str, unchanging: bool = False) -> None:
        """Only an `unchanging` file may be mapped, since truncating one that is would kill the process."""
        self._unchanging = unchanging
        weakref.finalize(self, file.close)
        if (length := file.seek(0, os.SEEK_END)) <= _KEPT_IN_MEMORY:
            with file:
                file.seek(0)
                file = io.BytesIO(file.read())
        self._file, self.subject, self._seeking = file, subject, threading.Lock()
        self._read_at(0, memoryview(header := bytearray(_HEADER.size))[:length])
        if header.startswith(LFS_POINTER):
            raise FusileError(f"{subject} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
        magic, version, start, _ = _HEADER.unpack(header)
        if magic != MAGIC:
            raise FusileError(f"{subject} is not a file that Fusile has saved, or its beginning is damaged.")
        if version > VERSION:
            raise FusileError(
                f"{subject} has format version {version}, and this Fusile reads up to {VERSION}. Upgrade Fusile."
            )
        if not _HEADER.size <= start < length:
            raise DamagedFile(subject, "it is truncated")
        self._read_at(start, memoryview(directory := bytearray(length - start)))
        if header != _HEADER.pack(MAGIC, VERSION, start, xxhash.xxh3_128_digest(directory)):
            raise DamagedFile(subject, "it is truncated, or its directory has changed")
        with self.parsing():
            contents = json.loads(directory)
            self.sections: dict[str, int] = dict(contents["sections"])
            self._sizes, self._checksums = map(list, zip(*contents["blobs"], strict=True))
            self._starts = list(itertools.accumulate(map(_padded, self._sizes), initial=_HEADER.size))
            if self._starts[-1] != start or not all(type(size) is int and size >= 0 for size in self._sizes):
                raise ValueError("the blobs do not fill the file")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """For making sense of contents whose checksums are right."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DamagedFile(self.subject, f"its contents are malformed ({error})") from error

    def read(self, blob: int) -> Array:
        """Into memory that goes back to the system when it is dropped."""
        home = returnable_bytes(_padded(self._sizes[blob]))
        self._fetch(blob, home)
        return home[: self._sizes[blob]]

    def read_together(self, blobs: Sequence[int]) -> list[Array]:
        """Into one block, in this order: it can have huge pages, and prefetching runs on into the next blob."""
        ends = list(itertools.accumulate((_padded(self._sizes[blob]) for blob in blobs), initial=0))
        mappable = self._unchanging and ends[-1] >= _THREADED_FROM
        if mappable and (whole := mapped_in_huge_pages(self._file.fileno())) is not None:
            for blob in blobs:
                self._check(blob, xxhash.xxh3_128(whole.data[self._starts[blob] : self._starts[blob + 1]]))
            return [whole[self._starts[blob] :][: self._sizes[blob]] for blob in blobs]
        block = aligned_bytes(ends[-1])
        homes = [block[start:end] for start, end in itertools.pairwise(ends)]
        if len(block) < _THREADED_FROM:
            list(map(self._fetch, blobs, homes))
        else:
            with ThreadPoolExecutor(min(_READERS, os.cpu_count() or 1)) as readers:
                list(readers.map(self._fetch, blobs, homes))
        return [home[: self._sizes[blob]] for blob, home in zip(blobs, homes, strict=True)]

    def verify(self) -> None:
        for blob in range(len(self._sizes)):
            self._fetch(blob)

    def _fetch(self, blob: int, home: Array | None = None) -> None:
        """Without a `home`, the blob is only checked."""
        size, checksum = _padded(self._sizes[blob]), xxhash.xxh3_128()
        memory = np.empty(min(size, _PIECE), UINT8).data if home is None else home.data
        for done in range(0, size, _PIECE):
            piece = memory[0 if home is None else done :][: min(size - done, _PIECE)]
            self._read_at(self._starts[blob] + done, piece)
            checksum.update(piece)
        self._check(blob, checksum)

    def _check(self, blob: int, checksum: xxhash.xxh3_128) -> None:
        if checksum.hexdigest() != self._checksums[blob]:
            size = _padded(self._sizes[blob])
            raise DamagedFile(self.subject, f"the {size} bytes from {self._starts[blob]} on fail their checksum")

    def _read_at(self, position: int, memory: memoryview) -> None:
        try:
            if isinstance(self._file, io.BytesIO):
                data = self._file.getvalue()[position : position + len(memory)]
                memory[: (count := len(data))] = data
            elif sys.platform == "win32":
                with self._seeking:
                    self._file.seek(position)
                    count = self._file.readinto(memory)
            else:  # a forked process shares the file's position
                count = os.preadv(self._file.fileno(), [memory], position)
        except OSError as error:
            raise DamagedFile(self.subject, f"it cannot be read ({error.strerror})") from None
        if count < len(memory):
            raise DamagedFile(self.subject, "it is truncated")

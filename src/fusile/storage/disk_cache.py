"""The disk cache of `compile`. Its entries are the two halves of a saved file.

One kind holds a model as it was read, and how to tell that its files are unchanged. The other holds what has been
compiled from such a model with one set of options. Either can be made again when it is lost.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from fusile.errors import FusileError
from fusile.ir.builtins import Literal
from fusile.ir.control_op import ControlOp
from fusile.ir.dtypes import UINT8, Array
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Module
from fusile.ir.op import FACTORIES, Op
from fusile.ir.program import Program
from fusile.ops.custom import registered_names
from fusile.progress import report
from fusile.runtime.blocks import MAPPED_TABLE_BYTES
from fusile.runtime.compiled import Compiled
from fusile.runtime.executable import Compiler
from fusile.runtime.sources import OnnxSource, ProgramSource, Source
from fusile.storage import saved
from fusile.storage.archive import Archive, DamagedFile, Writer
from fusile.storage.records import read_section, write_section
from fusile.storage.saved import SavedSource, fingerprint
from fusile.storage.store import Store

MAX_KEPT_VARIANTS = 4  # that calls have added: each rewrites the entry, and each start reads them all
_SETTLED_NANOSECONDS = 3 * 10**9  # longer than the tick of any file system's clock

Read = Callable[[Path | bytes, Callable[[Path], None]], OnnxSource | ProgramSource]
"""Reads a model. Before it opens a file of external data, it calls its second argument with the path."""


class _Seen(NamedTuple):
    """A file as it was just before it was read."""

    path: str
    size: int
    stamp: tuple[int, ...] | None  # None if it was so new that another write might leave the stamp as it is
    digest: str

    @staticmethod
    def now(path: Path) -> _Seen:
        size, *_, modified, changed = stamp = _stamp(path)
        settled = time.time_ns() - max(modified, changed) > _SETTLED_NANOSECONDS
        return _Seen(str(path), size, stamp if settled else None, _digest(path))

    def unchanged(self) -> bool:
        """The contents are read only if the stamp leaves a doubt."""
        with suppress(OSError):
            stamp = _stamp(Path(self.path))
            return stamp == self.stamp or (stamp[0] == self.size and _digest(Path(self.path)) == self.digest)
        return False


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def cached_source(model: Path | bytes, outputs: Sequence[str] | None, read: Read) -> Source:
    """The model from the cache, where it is put if it is missing; or else just what `read` gives."""
    store = Store.of_user()
    if store is None or (isinstance(model, Path) and not _is_file(model)):
        return read(model, lambda path: None)
    path = model.absolute() if isinstance(model, Path) else None
    identity = str(path) if isinstance(model, Path) else xxhash.xxh3_128_hexdigest(model)
    name = fingerprint([saved.code_fingerprint(), identity, repr(outputs)]) + ".model"
    entry = _Entry(store, name, partial(read, path, lambda path: None) if path else None)
    if found := entry.open():
        return found
    files: list[_Seen] = []
    room = store.limit // 2 - (len(model) if isinstance(model, bytes) else 0)  # the other half is for packed weights

    def note(file: Path) -> None:
        nonlocal room
        try:
            if (room := room - file.stat().st_size) >= 0:
                files.append(_Seen.now(file.absolute()))
        except OSError:
            room = -1

    if path:
        note(path)
    source = read(model, note)

    def fill(writer: Writer) -> None:
        write_section(writer, "files", files)
        saved.write_source(writer, source, source.inputs)

    if room < 0 or not _is_storable(source, store):
        return source
    store.write(name, fill)
    in_memory = len(files) == bool(path)  # external data is only mapped, and might change before it is compiled
    return entry.open(source if in_memory else None) or source


def cached_program(program: Program, outputs: Sequence[str] | None = None) -> Source:
    """`cached_source` for a program that an importer has made. It is recognized by its text and its literals."""
    source = ProgramSource(program, outputs)
    if (store := Store.of_user()) is None or not _is_storable(source, store):
        return source
    digests = [
        xxhash.xxh3_128_digest(np.ascontiguousarray(data).reshape(-1).view(UINT8).data) for data in _weights(source)
    ]
    return cached_source(b"".join([str(program).encode(), *digests]), outputs, lambda *_: source)


def _weights(source: OnnxSource | ProgramSource) -> list[Array]:
    if isinstance(source, OnnxSource):
        return list(source.model.graph.weights.values())
    return [op.data for op in _operators(source.main) if isinstance(op, Literal)]


def _operators(module: Module) -> Iterator[Op]:
    for at in module:
        yield at.op
        for body in at.op.modules if isinstance(at.op, ControlOp) else ():
            yield from _operators(body)


def _is_storable(source: OnnxSource | ProgramSource, store: Store) -> bool:
    if isinstance(source, ProgramSource) and any(op.mnemonic not in FACTORIES for op in _operators(source.main)):
        return False
    sizes = [weight.nbytes for weight in _weights(source)]
    return sum(sizes) <= store.limit // 2 and max(sizes, default=0) < MAPPED_TABLE_BYTES


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False


@dataclass(frozen=True)
class _Entry:
    store: Store
    name: str
    read_again: Callable[[], OnnxSource | ProgramSource] | None  # None for bytes, which are not kept

    def open(self, fresh: OnnxSource | ProgramSource | None = None) -> CachedSource | None:
        """The `fresh` model has just been written to it."""
        if archive := self.store.read(self.name):
            with suppress(DamagedFile):
                files = [_Seen(*file) for file in read_section(archive, "files")]
                if self.read_again is None and fresh is None:
                    archive.verify()
                if all(file.unchanged() for file in files):
                    return CachedSource(archive, self, files, fresh)
        return None


class CachedSource(SavedSource):
    def __init__(
        self, archive: Archive, entry: _Entry, files: Sequence[_Seen], fresh: OnnxSource | ProgramSource | None
    ) -> None:
        """The first build takes the `fresh` model, which spares reading it back."""
        self._entry, self._files, self._fresh = entry, files, fresh
        super().__init__(archive)

    def opened(self) -> OnnxSource | ProgramSource:
        """The weights are checked only now, since most starts never need them."""
        fresh, self._fresh = self._fresh, None
        try:
            return fresh or super().opened()
        except DamagedFile as damage:
            self._entry.store.discard(self._entry.name)
            if self._entry.read_again and all(file.unchanged() for file in self._files):
                return self._entry.read_again()
            raise FusileError(f"{damage} The model's own files have changed too; compile it anew.") from None

    def compiled(self, compiler: Compiler, inputs: Sequence[TensorInfo]) -> Compiled | None:
        if compiler.native and (archive := self._entry.store.read(self._native_name(compiler, inputs))):
            with suppress(DamagedFile):
                compiled = saved.read_native(archive, compiler, inputs)
                self._fresh = None
                return compiled and compiled.as_new()
        return None

    def keeper(self, compiler: Compiler, inputs: Sequence[TensorInfo]) -> Callable[[Compiled], None]:
        if compiler.native is None:
            return super().keeper(compiler, inputs)
        store, name = self._entry.store, self._native_name(compiler, inputs)

        def keep(compiled: Compiled) -> None:
            if compiled.added <= MAX_KEPT_VARIANTS and saved.has_native_form(compiler, compiled):
                report("writing to the cache")
                store.write(name, lambda writer: saved.write_native(writer, compiler, inputs, compiled))

        return keep

    def _native_name(self, compiler: Compiler, inputs: Sequence[TensorInfo]) -> str:
        assert compiler.native
        model = [self._entry.name, [file.digest for file in self._files], registered_names()]
        return fingerprint([model, saved.native_section(compiler, inputs), compiler.native.threads]) + ".code"

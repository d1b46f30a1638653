"""An engine as the sections of an archive.

Every later release reads the first three:

    signature   the inputs, as the user has narrowed them, the outputs, and an ONNX model's outline
    program     the model from before any guess about sizes, or the module that the user built
    recipe      the options of `compile`
    native:*    the variants' lowered modules, packed weights and machine code, under a name that `native_section` gives
"""

from __future__ import annotations

import dataclasses
import importlib.resources
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Model
from fusile.ir.dtypes import Array
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Module
from fusile.ir.op import Op, leaves
from fusile.ir.program import Program
from fusile.ir.shape import Shape
from fusile.ops.custom import Custom
from fusile.runtime.compiled import Compiled, Snapshot, Variant
from fusile.runtime.executable import Compiler, NativeForm, Recipe
from fusile.runtime.signature import Signature
from fusile.runtime.sources import OnnxSource, ProgramSource, Source
from fusile.storage.archive import MAGIC, Archive, Writer, replacing
from fusile.storage.records import read_section, write_section


def is_saved(path: str | os.PathLike[str]) -> bool:
    """A pipe never is, since looking would consume it."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def open_saved(
    path: str | os.PathLike[str], outputs: Sequence[str] | None = None, trusted: bool = False
) -> SavedSource:
    """Checks all of the file now, though most of it may never be needed."""
    try:
        archive = Archive(Path(path).open("rb"), repr(str(path)))  # noqa: SIM115
    except OSError as error:
        raise FusileError(f"Cannot read {str(path)!r}: {error.strerror}.") from None
    archive.verify()
    return SavedSource(archive, outputs, trusted)


class SavedSource:
    """A program that is read from its archive for each build, so that its weights take no memory in between."""

    def __init__(self, archive: Archive, outputs: Sequence[str] | None = None, trusted: bool = False) -> None:
        """Unless it is `trusted`, the archive's machine code is left alone."""
        self.archive, self._chosen, self._trusted = archive, outputs, trusted
        with archive.parsing():
            signature = read_section(archive, "signature")
            self.inputs, self.outputs = _tensors(signature["inputs"]), _tensors(signature["outputs"])
            self.outline = _outline(signature["outline"])
        self.trusts_names = self.outline is None
        if outputs is not None:
            self.outputs = self.opened().outputs

    @property
    def recipe(self) -> Recipe:
        with self.archive.parsing():
            return Recipe(**read_section(self.archive, "recipe"))

    def opened(self) -> OnnxSource | ProgramSource:
        with self.archive.parsing():
            if isinstance(content := read_section(self.archive, "program"), Model):
                return OnnxSource(content, self._chosen)
            program = Program(content["main"])
            program.output_names = content["outputs"]
            return ProgramSource(program, self._chosen)

    def build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], example: Sequence[Any] | None) -> Program:
        with self.archive.parsing():
            return self.opened().build(inputs, pinned, example)

    def weights(self) -> Mapping[str, Array]:
        return self.opened().weights()

    def compiled(self, compiler: Compiler, inputs: Sequence[TensorInfo]) -> Compiled | None:
        return read_native(self.archive, compiler, inputs) if self._trusted and self._chosen is None else None

    def keeper(self, compiler: Compiler, inputs: Sequence[TensorInfo]) -> Callable[[Compiled], None]:
        """What to do with newly compiled variants. A user's file is never changed."""
        return lambda compiled: None


def _tensors(signature: Any) -> list[TensorInfo]:
    if not all(isinstance(name, str) and isinstance(shape, Shape) for name, shape in signature):
        raise TypeError("a signature consists of names and shapes")
    return list(map(TensorInfo._make, signature))


def _outline(record: Any) -> Model | None:
    if record is None:
        return None
    if not isinstance(record, Model):
        raise TypeError("an outline is a model")
    _tensors([*record.graph.inputs, *record.graph.outputs, *record.overridable])
    return record


def save_engine(path: str | os.PathLike[str], engine: Snapshot) -> None:
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise FusileError(f"`save` takes the path of a file, not {path!r}.")
    try:
        with replacing(Path(path)) as file:
            _write_engine(file, engine)
            os.fsync(file.fileno())
    except OSError as error:
        raise FusileError(f"Cannot write {str(path)!r}: {error.strerror}.") from None


def engine_bytes(engine: Snapshot) -> bytes:
    _write_engine(memory := io.BytesIO(), engine)
    return memory.getvalue()


def _write_engine(file: BinaryIO, engine: Snapshot) -> None:
    (source, inputs, compiler, compiled), writer = engine, Writer(file)
    write_section(writer, "recipe", dataclasses.asdict(compiler.recipe))
    write_source(writer, source, inputs)
    if has_native_form(compiler, compiled):
        write_native(writer, compiler, inputs, compiled)
    writer.finish()


def write_source(writer: Writer, source: Source, inputs: Sequence[TensorInfo]) -> None:
    signature = {"inputs": list(inputs), "outputs": source.outputs, "outline": source.outline}
    write_section(writer, "signature", signature)
    match source.opened() if isinstance(source, SavedSource) else source:
        case OnnxSource(model=model):
            write_section(writer, "program", model)
        case ProgramSource(main=main, outputs=outputs):
            write_section(writer, "program", {"main": main, "outputs": [name for name, _ in outputs]})


def fingerprint(value: Any) -> str:
    write_section(writer := Writer(io.BytesIO()), "", value)
    return xxhash.xxh3_128_hexdigest(writer.directory)


@cache
def code_fingerprint() -> str:
    """Of Fusile's own files, since a checkout changes without a new version."""

    def contents(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name != "__pycache__":
                yield from contents(entry) if entry.is_dir() else [entry.name.encode(), entry.read_bytes()]

    return xxhash.xxh3_128_hexdigest(b"\0".join(contents(importlib.resources.files("fusile"))))


def native_section(compiler: Compiler, inputs: Sequence[TensorInfo]) -> str:
    """A name that changes with whatever the code depends on, but for the program."""
    assert compiler.native
    options = dataclasses.astuple(dataclasses.replace(compiler.recipe, threads=None))
    return "native:" + fingerprint([code_fingerprint(), compiler.native.machine, options, list(inputs)])


def has_native_form(compiler: Compiler, compiled: Compiled) -> bool:
    """Code that is compiled around a user's operator would outlive a change to that operator."""
    own = (variant.executable.module for variant in (*compiled.variants, *compiled.spare))
    streams = (has_native_form(compiler, inner) for _, inner in compiled.streams.values())
    return compiler.native is not None and all(map(_is_built_in, own)) and all(streams)


def _is_built_in(value: object) -> bool:
    if isinstance(value, Module):
        return all(_is_built_in(at.op) for at in value)
    if not isinstance(value, Op):
        return True
    ours = type(value).__module__.startswith("fusile.") and not isinstance(value, Custom)
    return ours and all(map(_is_built_in, leaves(tuple(value.attributes.values()))))


def write_native(writer: Writer, compiler: Compiler, inputs: Sequence[TensorInfo], compiled: Compiled) -> None:
    assert compiler.native
    write_section(writer, native_section(compiler, inputs), _frozen(compiled, compiler.native), lowered=True)


def read_native(archive: Archive, compiler: Compiler, inputs: Sequence[TensorInfo]) -> Compiled | None:
    """None if the archive has nothing for this code, this machine and these options."""
    if compiler.native is None or (section := native_section(compiler, inputs)) not in archive.sections:
        return None
    return _thawed(read_section(archive, section, lowered=True), compiler.native)


def _frozen(compiled: Compiled, native: NativeForm) -> Any:
    variants = [
        (each.occasion, each.signature.inputs, each.outputs, each.guards, each.draws, native.freeze(each.executable))
        for each in (*compiled.variants, *compiled.spare)
    ]
    return variants, {pairs: (axes, _frozen(inner, native)) for pairs, (axes, inner) in compiled.streams.items()}


def _thawed(frozen: Any, native: NativeForm) -> Compiled:
    variants, streams = frozen
    return Compiled(
        [
            Variant(occasion, Signature(inputs), outputs, guards, draws, native.thaw(executable))
            for occasion, inputs, outputs, guards, draws, executable in variants
        ],
        {pairs: (axes, _thawed(inner, native)) for pairs, (axes, inner) in streams.items()},
    )

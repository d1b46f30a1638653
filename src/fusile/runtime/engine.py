"""A compiled model, and the variants of it that calls have called for."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import STRING
from fusile.ir.guards import NeedsExample, WrongGuess
from fusile.ir.inputs import DeviceArray, TensorInfo
from fusile.ir.program import Program
from fusile.ops.random import STREAMS, Streams
from fusile.runtime.executable import BoundCall, Compiler, Executable, Tracer
from fusile.runtime.narrowing import is_ranked, optimal_sizes, seen_in
from fusile.runtime.signature import Signature
from fusile.runtime.sources import Source
from fusile.runtime.stream import Stream, StreamSource, growth_axes
from fusile.runtime.variants import Compiled, Occasion, Pairs, Variant
from fusile.storage.saved import save_engine, write_engine

MAX_VARIANTS = 16  # past this, the one unused for longest is dropped
_REMEMBERED_SIZES = 64


class Engine:
    """A compiled model. Make one with `fusile.compile` or `fusile.load`."""

    def __init__(
        self,
        source: Source,
        inputs: list[TensorInfo],
        compiler: Compiler,
        compiled: Compiled | None = None,
        remember: Callable[[Compiled], None] = lambda compiled: None,
    ) -> None:
        """Starts from what is `compiled` already, if anything, and has `remember` called when that grows."""
        self.inputs = inputs
        self.outputs = source.outputs
        self._names, self._signature = [name for name, _ in inputs], Signature(inputs)
        self._source, self._compiler, self._intake, self._remember = source, compiler, compiler.intake, remember
        self._compiles = 0
        self._optimal: list[Variant] = []  # for the sizes that the inputs call optimal
        self._variants: list[Variant] = []  # the last one used comes first
        self._launches: dict[Hashable, BoundCall] = {}  # by the inputs' shapes and types
        self._streamers: dict[Pairs, Engine] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a lock that is held
        self._random_streams: Streams = {}
        self._spare = list(compiled.spare) if compiled else []
        self._spare_streams = dict(compiled.streams) if compiled else {}
        for variant in compiled.variants if compiled else self._first_variants():
            (self._optimal if variant.occasion == "optimal" else self._variants).append(variant)
            self._count(variant)
        if not compiled:
            remember(self._compiled())

    def _first_variants(self) -> Iterator[Variant]:
        if program := self._declared_program({}):
            yield self._compile(program, "declared")
            for pinned in optimal_sizes(self.inputs):
                with suppress(FusileError):  # a mix of optimal sizes that the model cannot take
                    if program := self._declared_program(pinned):
                        yield self._compile(program, "optimal")

    @property
    def _compiling(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @property
    def variants(self) -> int:
        """How many times the program has been compiled."""
        return self._compiles + sum(engine.variants for engine in self._streamers.values())

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""
        return list(dict.fromkeys(step for variant in self._variants for step in variant.executable.host_steps))

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """The model's outputs, in its order, as new arrays."""
        inputs = {} if inputs is None else inputs
        if self._intake and isinstance(inputs, Mapping):
            inputs = {name: self._intake(value) for name, value in inputs.items()}
        outer_streams = STREAMS.set(self._random_streams)
        try:
            # Arrays of the shapes and types of an earlier call need no other check.
            try:
                values = [inputs[name] for name in self._names]
                launch = self._launches.get((len(inputs), *[(type(x), x.shape, x.dtype) for x in values]))
            except (LookupError, AttributeError, TypeError):
                launch = None
            if launch:
                try:
                    return launch(values)
                except WrongGuess:
                    pass
            return self._run_first_fit(self._signature.checked(inputs))[1]
        except MemoryError as error:
            raise FusileError(f"There is not enough memory for this call: {error}") from None
        finally:
            STREAMS.reset(outer_streams)

    def stream(self, pairs: Mapping[str, str]) -> Stream:
        """A sequence of calls, in which each output that `pairs` names becomes the next call's input.

        An output that is its input with something appended, as a decoder's cache is, grows in place.
        """
        with self._compiling:
            if (key := tuple(pairs.items())) not in self._streamers:
                self._add_streamer(key)
        streamer = self._streamers[key]
        assert isinstance(streamer._source, StreamSource)
        return Stream(streamer._source, streamer.run, self._intake)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, the options and all that has been compiled so far to one file, for `fusile.load`."""
        save_engine(path, self._source, self.inputs, self._compiler, self._compiled())

    def _to_bytes(self) -> bytes:
        write_engine(memory := io.BytesIO(), self._source, self.inputs, self._compiler, self._compiled())
        return memory.getvalue()

    def _compiled(self) -> Compiled:
        streams = dict(self._spare_streams)
        for pairs, streamer in list(self._streamers.items()):
            assert isinstance(streamer._source, StreamSource)
            streams[pairs] = streamer._source.axes, streamer._compiled()
        variants = sorted([*self._optimal, *self._variants], key=lambda variant: variant.occasion != "declared")
        return Compiled(variants, streams, self._spare)

    def _add_streamer(self, pairs: Pairs) -> None:
        axes, compiled = self._spare_streams.get(pairs, (None, None))
        if axes is None:
            axes = growth_axes(self._source, dict(pairs), self._declared_program({}))
        source = StreamSource(self._source, self.inputs, dict(pairs), axes)
        self._streamers[pairs] = Engine(source, source.inputs, self._compiler, compiled)
        if not self._spare_streams.pop(pairs, None):
            self._remember(self._compiled())

    def _trace(self, inputs: Mapping[str, Any], tracer: Tracer) -> Executable:
        """For the tools: runs these inputs, and then again under `tracer`. Returns what ran them."""
        variant, _ = self._run_first_fit(values := self._signature.checked(inputs))
        self._launch(variant, values)(values, tracer)
        return variant.executable

    def _declared_program(self, pinned: Mapping[str, int]) -> Program | None:
        """None if it takes a call to tell."""
        if all(is_ranked(shape) for _, shape in self.inputs):
            with suppress(NeedsExample):
                return self._source.build(_pinned(self.inputs, pinned), pinned, None)
        return None

    def _run_first_fit(self, values: Sequence[Any]) -> tuple[Variant, list[Any]]:
        if found := self._run_any(tried := [*self._optimal, *self._variants, *self._spare], values):
            return found
        with self._compiling:
            newer = [variant for variant in self._variants if variant not in tried]  # from calls that came first
            if not (found := self._run_any(newer, values)):
                found = self._run_new_variant(values)
                self._remember(self._compiled())
            return found

    def _run_any(self, variants: Sequence[Variant], values: Sequence[Any]) -> tuple[Variant, list[Any]] | None:
        for variant in variants:
            with suppress(WrongGuess):
                return variant, self._run_variant(variant, values)
        return None

    def _launch(self, variant: Variant, values: Sequence[Any]) -> BoundCall:
        return variant.executable.bind(variant.signature.sizes(values, variant.guards, self.inputs))

    def _run_variant(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        launch = self._launch(variant, values)
        results = launch(values)
        if variant in self._spare:
            self._spare = [other for other in self._spare if other is not variant]
            self._count(variant)
        if variant not in self._optimal:
            self._variants = [variant, *(other for other in self._variants if other is not variant)][:MAX_VARIANTS]
        if len(self._launches) >= _REMEMBERED_SIZES:
            self._launches.clear()
        if all((type(x) is np.ndarray or isinstance(x, DeviceArray)) and x.dtype != STRING for x in values):
            self._launches[len(values), *[(type(x), x.shape, x.dtype) for x in values]] = launch
        return results

    def _run_new_variant(self, values: Sequence[Any]) -> tuple[Variant, list[Any]]:
        """Fixes more and more symbols to this call's sizes, until no guess is wrong."""
        inputs = seen_in(self.inputs, values, split_names=not self._source.trusts_names)
        pinned: dict[str, int] = {}
        while True:
            try:
                program = self._build(inputs, pinned, values)
                Signature(program.inputs).sizes(values, program.main.guards, self.inputs)
                self._count(variant := self._compile(program, "call"))
                return variant, self._run_variant(variant, values)
            except WrongGuess as wrong:
                suspects = {name: size for name, size in wrong.suspects.items() if name not in pinned}
                if not suspects:
                    raise FusileError(str(wrong)) from None
                # Broadcasting and emptiness are the usual causes, and fixing those alone keeps the variant general.
                pinned |= {name: size for name, size in suspects.items() if size <= 1} or suspects

    def _build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], values: Sequence[Any]) -> Program:
        values = [np.asarray(x) if isinstance(x, DeviceArray) else x for x in values]  # an importer may need to look
        try:
            return self._source.build(_pinned(inputs, pinned), pinned, values)
        except WrongGuess:
            raise
        except FusileError as error:
            shapes = [
                f"{name!r} is {list(value.shape)}"
                for (name, _), value in zip(inputs, values, strict=True)
                if type(value) is np.ndarray
            ]
            raise FusileError(f"{error} In this call, {', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}.") from None

    def _compile(self, program: Program, occasion: Occasion) -> Variant:
        interface = Signature(program.inputs), program.outputs, list(program.main.guards)
        return Variant(occasion, *interface, self._compiler.compile(program.main))

    def _count(self, variant: Variant) -> None:
        self.outputs = self.outputs if self._compiles else variant.outputs
        self._compiles += 1
        self._launches.clear()  # they may hold on to a variant that is about to be dropped


def _pinned(inputs: Sequence[TensorInfo], pinned: Mapping[str, int]) -> list[TensorInfo]:
    return [TensorInfo(name, shape.substituted(pinned)) for name, shape in inputs]

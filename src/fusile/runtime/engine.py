"""A compiled model: it binds a call's inputs, and calls."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fusile.ir.guards import WrongGuess
from fusile.ir.inputs import TensorInfo
from fusile.progress import reported
from fusile.runtime.compiled import Compiled, Pairs, Snapshot
from fusile.runtime.executable import Compiler, Destinations, Executable, Request, Tracer
from fusile.runtime.feeding import Feeding
from fusile.runtime.sources import Source, defaults_of
from fusile.runtime.stream import Stream
from fusile.runtime.stream_source import StreamSource, growth_axes
from fusile.runtime.variants import Variants, key_of, out_of_memory


class Engine:
    """A compiled model. Make one with `fusile.compile` or `fusile.load`."""

    def __init__(
        self,
        source: Source,
        inputs: list[TensorInfo],
        compiler: Compiler,
        save: Callable[[str | os.PathLike[str], Snapshot], None],
        compiled: Compiled | None = None,
        remember: Callable[[Compiled], None] = lambda compiled: None,
    ) -> None:
        """Starts from what is `compiled` already, if anything, and has `remember` called when that grows."""
        self.inputs, self._names = inputs, [name for name, _ in inputs]
        self._source, self._compiler, self._save = source, compiler, save
        feeding = Feeding(compiler.intake, defaults_of(source, inputs))
        self._feeding = feeding if any(feeding) else None
        self._remember = remember
        self._variants = Variants(source, inputs, compiler, compiled)
        self._calls = self._variants.calls
        self._streams: dict[Pairs, Variants] = {}
        self._spare_streams = dict(compiled.streams) if compiled else {}
        if not compiled:
            self._grown()

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._variants.outputs

    @property
    def variants(self) -> int:
        """How many times the program has been compiled."""
        return sum(each.compiles for each in (self._variants, *self._streams.values()))

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""
        return list(dict.fromkeys(step for variant in self._variants.recent for step in variant.executable.host_steps))

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """The model's outputs, in its order, as new arrays."""
        inputs = {} if inputs is None else inputs
        if self._feeding:
            inputs = self._feeding(inputs)
        key: list[Any]
        try:
            # Arrays of the shapes and types of an earlier call need no other check.
            try:
                values, key = [], [len(inputs)]  # `key_of`, without its checks
                for name in self._names:
                    values.append(x := inputs[name])
                    key += type(x), x.shape, x.dtype
                call = self._calls.get(tuple(key))
            except (LookupError, AttributeError, TypeError):
                call = None
            if call:
                try:
                    return call(values)
                except WrongGuess:
                    pass
            values = self._variants.signature.checked(inputs)
            return self._variants.run(Request(values), key_of(values), self._grown).results
        except MemoryError as error:
            raise out_of_memory(error) from None

    def stream(self, pairs: Mapping[str, str]) -> Stream:
        """A sequence of calls, in which each output that `pairs` names becomes the next call's input.

        An output that is its input with something appended, as a decoder's cache is, grows in place.
        """
        with self._variants.compiling, reported("Fusile is compiling a stream"):
            if (key := tuple(pairs.items())) not in self._streams:
                self._add_stream(key)
        return Stream(self._streams[key], self._feeding)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, the options and all that has been compiled so far to one file, for `fusile.load`."""
        self._save(path, self._snapshot())

    def _snapshot(self) -> Snapshot:
        streams = dict(self._spare_streams)
        for pairs, variants in list(self._streams.items()):
            assert isinstance(variants.source, StreamSource)
            streams[pairs] = variants.source.axes, variants.compiled
        return Snapshot(self._source, self.inputs, self._compiler, replace(self._variants.compiled, streams=streams))

    def _grown(self) -> None:
        self._remember(self._snapshot().compiled)

    def _add_stream(self, pairs: Pairs) -> None:
        axes, compiled = self._spare_streams.get(pairs, (None, None))
        if axes is None:
            axes = growth_axes(self._source, self.inputs, dict(pairs), self._variants.declared_program({}))
        source = StreamSource(self._source, self.inputs, dict(pairs), axes)
        self._streams[pairs] = Variants(source, source.inputs, self._compiler, compiled)
        if not self._spare_streams.pop(pairs, None):
            self._grown()

    def _checked(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._variants.signature.checked(self._feeding(inputs) if self._feeding else inputs)

    def _run_with(self, inputs: Mapping[str, Any], tracer: Tracer | None, into: Destinations | None) -> list[Any]:
        """`run`, with the other arguments of a `BoundCall`."""
        key = key_of(values := self._checked(inputs))
        try:
            if call := self._calls.get(key):
                with suppress(WrongGuess):
                    return call(values, tracer, into)
            return self._variants.run(Request(values, tracer, into), key, self._grown).results
        except MemoryError as error:
            raise out_of_memory(error) from None

    def _trace(self, inputs: Mapping[str, Any], tracer: Tracer) -> Executable:
        """For the tools: runs these inputs, and then again under `tracer`. Returns what ran them."""
        fit = self._variants.run(Request(values := self._checked(inputs)), grown=self._grown)
        fit.call(values, tracer)
        return fit.variant.executable

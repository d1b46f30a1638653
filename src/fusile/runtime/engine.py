"""A compiled model, and the variants of it that calls have called for."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.evaluate import check_guards
from fusile.ir.guards import Guard, NeedsExample, WrongGuess
from fusile.ir.inputs import TensorInfo, bind_sizes, checked_inputs
from fusile.ir.module import Module
from fusile.ir.program import Program
from fusile.ops.random import STREAMS, Streams
from fusile.runtime.executable import Executable, Launch, Tracer
from fusile.runtime.signature import is_ranked, seen_in
from fusile.runtime.sources import Source

MAX_VARIANTS = 16  # past this, the one unused for longest is dropped
_REMEMBERED_SIZES = 64


def call_sizes(inputs: Sequence[TensorInfo], guards: Sequence[Guard], values: Sequence[Any]) -> dict[str, int]:
    """The symbols' values in a call. Raises WrongGuess if the inputs or the guards rule that call out."""
    try:
        checked_inputs(inputs, {name: value for (name, _), value in zip(inputs, values, strict=True)})
    except FusileError as error:
        raise WrongGuess(str(error)) from None
    sizes: dict[str, int] = {}
    bind_sizes(inputs, values, sizes)
    check_guards(guards, sizes)
    return sizes


class Variant:
    """One compilation, valid for the calls that fit its inputs and pass its guards."""

    def __init__(self, program: Program, compile_module: Callable[[Module], Executable]) -> None:
        self.inputs, self.guards = program.inputs, list(program.main.guards)
        self.executable = compile_module(program.main)
        self._launches: dict[tuple[Any, ...], Launch] = {}

    def launch_for(self, values: Sequence[Any]) -> Launch:
        key = tuple(value.shape if type(value) is np.ndarray else object() for value in values)
        if (launch := self._launches.get(key)) is None:
            launch = self.executable.bind(call_sizes(self.inputs, self.guards, values))
            if len(self._launches) >= _REMEMBERED_SIZES:
                self._launches.clear()
            self._launches[key] = launch
        return launch


class Engine:
    """A compiled model. Make one with `fusile.compile`."""

    def __init__(
        self, source: Source, inputs: list[TensorInfo], compile_module: Callable[[Module], Executable]
    ) -> None:
        self.inputs = inputs
        self.outputs = source.outputs
        self.variants = 0
        """How many times the program has been compiled."""
        self._source, self._compile_module = source, compile_module
        self._variants: list[Variant] = []  # the last one used comes first
        self._compiling = threading.Lock()
        self._random_streams: Streams = {}
        if all(is_ranked(shape) for _, shape in inputs):
            with suppress(NeedsExample):
                program = source.build(inputs, {}, None)
                self.outputs = program.outputs
                self._variants = [self._compile(program)]

    @property
    def host_steps(self) -> list[str]:
        """The nodes that NumPy computes, for want of a kernel."""
        return list(dict.fromkeys(step for variant in self._variants for step in variant.executable.host_steps))

    def run(self, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """The model's outputs, in its order, as new arrays."""
        values = checked_inputs(self.inputs, {} if inputs is None else inputs)
        outer_streams = STREAMS.set(self._random_streams)
        try:
            known = self._variants
            for variant in known:
                try:
                    results = variant.launch_for(values)(values)
                except WrongGuess:
                    continue
                if variant is not known[0]:
                    self._promote(variant)
                return results
            with self._compiling:
                return self._run_new_variant(values)
        except MemoryError as error:
            raise FusileError(f"There is not enough memory for this call: {error}") from None
        finally:
            STREAMS.reset(outer_streams)

    def _trace(self, inputs: Mapping[str, Any], tracer: Tracer) -> Executable:
        """For the tools: runs these inputs, and then again under `tracer`. Returns what ran them."""
        self.run(inputs)
        variant, values = self._variants[0], checked_inputs(self.inputs, inputs)
        variant.launch_for(values)(values, tracer)
        return variant.executable

    def _run_new_variant(self, values: Sequence[Any]) -> list[Any]:
        """Fixes more and more symbols to this call's sizes, until no guess is wrong."""
        inputs = seen_in(self.inputs, values, split_names=not self._source.trusts_names)
        pinned: dict[str, int] = {}
        while True:
            try:
                program = self._build(inputs, pinned, values)
                call_sizes(program.inputs, list(program.main.guards), values)
                variant = self._compile(program)
                results = variant.launch_for(values)(values)
            except WrongGuess as wrong:
                suspects = {name: size for name, size in wrong.suspects.items() if name not in pinned}
                if not suspects:
                    raise FusileError(str(wrong)) from None
                # Broadcasting and emptiness are the usual causes, and fixing those alone keeps the variant general.
                pinned |= {name: size for name, size in suspects.items() if size <= 1} or suspects
            else:
                self.outputs = self.outputs if self._variants else program.outputs
                self._promote(variant)
                return results

    def _build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], values: Sequence[Any]) -> Program:
        try:
            return self._source.build(
                [TensorInfo(name, shape.substituted(pinned)) for name, shape in inputs], pinned, values
            )
        except WrongGuess:
            raise
        except FusileError as error:
            shapes = [
                f"{name!r} is {list(value.shape)}"
                for (name, _), value in zip(inputs, values, strict=True)
                if type(value) is np.ndarray
            ]
            raise FusileError(f"{error} In this call, {', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}.") from None

    def _compile(self, program: Program) -> Variant:
        variant = Variant(program, self._compile_module)
        self.variants += 1
        return variant

    def _promote(self, variant: Variant) -> None:
        self._variants = [variant, *(other for other in self._variants if other is not variant)][:MAX_VARIANTS]

"""Finding the compilation of a program that fits a call, and making a new one if none does."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import STRING
from fusile.ir.guards import NeedsExample, WrongGuess
from fusile.ir.inputs import DeviceArray, TensorInfo
from fusile.ir.program import Program
from fusile.ops.random import STREAMS, Streams, draws
from fusile.progress import reported
from fusile.runtime.compiled import Compiled, Occasion, Variant
from fusile.runtime.executable import BoundCall, Compiler, Destinations, Request, Tracer
from fusile.runtime.narrowing import is_ranked, optimal_sizes, seen_in
from fusile.runtime.signature import Signature
from fusile.runtime.sources import Source

MAX_VARIANTS = 16  # past this, the one unused for longest is dropped
_REMEMBERED_CALLS = 64


class Fit(NamedTuple):
    variant: Variant
    call: BoundCall
    results: list[Any]


class Variants:
    def __init__(self, source: Source, inputs: list[TensorInfo], compiler: Compiler, compiled: Compiled | None) -> None:
        """Starts from what is `compiled` already, if anything."""
        self.source, self.inputs, self.signature, self._compiler = source, inputs, Signature(inputs), compiler
        self.outputs = source.outputs
        self.compiles = 0
        self.calls: dict[Hashable, BoundCall] = {}
        """Those that have worked, by whatever the caller recognizes their inputs by."""
        self._optimal: list[Variant] = []  # for the sizes that the inputs call optimal
        self.recent: list[Variant] = []  # the last one used comes first
        self._spare = list(compiled.spare) if compiled else []
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a lock that is held
        self._generators: Streams = {}
        for variant in compiled.variants if compiled else self._first_variants():
            (self._optimal if variant.occasion == "optimal" else self.recent).append(variant)
            self._count(variant)

    def _first_variants(self) -> Iterator[Variant]:
        if program := self.declared_program({}):
            yield self._compile(program, "declared")
            for pinned in optimal_sizes(self.inputs):
                with suppress(FusileError):  # a mix of optimal sizes that the model cannot take
                    if program := self.declared_program(pinned):
                        yield self._compile(program, "optimal")

    @property
    def compiling(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @property
    def compiled(self) -> Compiled:
        variants = sorted([*self._optimal, *self.recent], key=lambda variant: variant.occasion != "declared")
        return Compiled(variants, spare=self._spare)

    def declared_program(self, pinned: Mapping[str, int]) -> Program | None:
        """None if it takes a call to tell."""
        if all(is_ranked(shape) for _, shape in self.inputs):
            with suppress(NeedsExample):
                return self.source.build(_pinned(self.inputs, pinned), pinned, None)
        return None

    def run(self, request: Request, key: Hashable = None, grown: Callable[[], None] = lambda: None) -> Fit:
        """The values have been checked. A `key` enters their call in `calls`. `grown` follows if it had to compile."""
        if not (fit := self._run_any(tried := [*self._optimal, *self.recent, *self._spare], request)):
            with self.compiling:
                newer = [variant for variant in self.recent if variant not in tried]  # from calls that came first
                if not (fit := self._run_any(newer, request)):
                    with reported("Fusile is compiling a variant for this call"):
                        fit = self._run_new_variant(request)
                        grown()
        if key is not None:
            if len(self.calls) >= _REMEMBERED_CALLS:
                self.calls.clear()
            self.calls[key] = fit.call
        return fit

    def _run_any(self, variants: Sequence[Variant], request: Request) -> Fit | None:
        for variant in variants:
            with suppress(WrongGuess):
                return self._run_variant(variant, request)
        return None

    def _run_variant(self, variant: Variant, request: Request) -> Fit:
        call = variant.executable.bind(variant.signature.sizes(request.values, variant.guards, self.inputs))
        if variant.draws:
            call = partial(_drawing_from, self._generators, call)
        results = call(*request)
        if variant in self._spare:
            self._spare = [other for other in self._spare if other is not variant]
            self._count(variant)
        if variant not in self._optimal:
            self.recent = [variant, *(other for other in self.recent if other is not variant)][:MAX_VARIANTS]
        return Fit(variant, call, results)

    def _run_new_variant(self, request: Request) -> Fit:
        """Fixes more and more symbols to this call's sizes, until no guess is wrong."""
        values = request.values
        inputs = seen_in(self.inputs, values, split_names=not self.source.trusts_names)
        pinned: dict[str, int] = {}
        while True:
            try:
                program = self._build(inputs, pinned, values)
                Signature(program.inputs).sizes(values, program.main.guards, self.inputs)
                self._count(variant := self._compile(program, "call"))
                return self._run_variant(variant, request)
            except WrongGuess as wrong:
                suspects = {name: size for name, size in wrong.suspects.items() if name not in pinned}
                if not suspects:
                    raise FusileError(str(wrong)) from None
                # Broadcasting and emptiness are the usual causes, and fixing those alone keeps the variant general.
                pinned |= {name: size for name, size in suspects.items() if size <= 1} or suspects

    def _build(self, inputs: Sequence[TensorInfo], pinned: Mapping[str, int], values: Sequence[Any]) -> Program:
        values = [np.asarray(x) if isinstance(x, DeviceArray) else x for x in values]  # an importer may need to look
        try:
            return self.source.build(_pinned(inputs, pinned), pinned, values)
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
        interface = Signature(program.inputs), program.outputs, list(program.main.guards), draws(program.main)
        return Variant(occasion, *interface, self._compiler.compile(program.main))

    def _count(self, variant: Variant) -> None:
        self.outputs = self.outputs if self.compiles else variant.outputs
        self.compiles += 1
        self.calls.clear()  # they may hold on to a variant that is about to be dropped


def _pinned(inputs: Sequence[TensorInfo], pinned: Mapping[str, int]) -> list[TensorInfo]:
    return [TensorInfo(name, shape.substituted(pinned)) for name, shape in inputs]


def key_of(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """What all inputs have in common that need the same checks as these. None if their contents matter too."""
    key: list[Any] = [len(values)]
    for x in values:
        if not (type(x) is np.ndarray or isinstance(x, DeviceArray)) or x.dtype == STRING:
            return None
        key += type(x), x.shape, x.dtype
    return tuple(key)


def out_of_memory(error: MemoryError) -> FusileError:
    return FusileError(f"There is not enough memory for this call: {error}")


def _drawing_from(
    generators: Streams,
    call: BoundCall,
    arguments: Sequence[Any],
    tracer: Tracer | None = None,
    into: Destinations | None = None,
) -> list[Any]:
    outer = STREAMS.set(generators)
    try:
        return call(arguments, tracer, into)
    finally:
        STREAMS.reset(outer)

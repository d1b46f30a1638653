"""Programs, which are compiled in place, and their files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusile import api
from fusile.compat.migraphx import _gpu
from fusile.compat.migraphx._argument import argument
from fusile.compat.migraphx._module import module
from fusile.compat.migraphx._shape import shape
from fusile.errors import FusileError
from fusile.ir.inputs import TensorInfo
from fusile.ir.module import Module, ancestors
from fusile.ir.program import Program
from fusile.runtime.engine import Engine
from fusile.storage.saved import engine_bytes
from fusile.targets import Options, find_target

_OUTPUT = "main:#output_{}"


@dataclass(frozen=True)
class target:
    _name: str


def get_target(name: str) -> target:
    find_target(name, Options())
    return target(name)


def target_name(t: target) -> str:
    if not isinstance(t, target):
        raise FusileError(f"A target comes from `get_target`, and {t!r} does not.")
    return t._name


class program:
    def __init__(self) -> None:
        self._engine: Engine | None = None

    @cached_property
    def _main(self) -> module:
        """A loaded program is taken out of its file only on need."""
        native = self._engine._source.build(self._engine.inputs, {}, None).main if self._engine else Module()
        return module(native, is_main=True)

    @property
    def _native(self) -> Program:
        return Program(self._main._native)

    def _become(self, native: Program) -> program:
        self._main, self._engine = module(native.main, is_main=True), None
        return self

    def get_main_module(self) -> module:
        return self._main

    def create_module(self, name: str) -> module:
        return module(Module(), is_main=False)

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        """Without `offload_copy`, each output of a fixed size has a parameter too, for its buffer."""
        outputs = enumerate(self.get_output_shapes() if self._stays_on_gpu else ())
        buffers = {_OUTPUT.format(at): each for at, each in outputs if not each.dynamic()}
        return {name: shape._of(native) for name, native in self._inputs} | buffers

    def get_output_shapes(self) -> list[shape]:
        return [shape._of(native) for _, native in (self._engine or self._native).outputs]

    @property
    def _inputs(self) -> list[TensorInfo]:
        return (self._engine or self._native).inputs

    def is_compiled(self) -> bool:
        return self._engine is not None

    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        """`fast_math` changes nothing: infinities and NaN always behave as written."""
        name = target_name(t)
        self._engine = api.compile(self._native, name, offload_copy=offload_copy or name != "gpu", tune=exhaustive_tune)

    def run(self, params: Mapping[str, Any]) -> list[Any]:
        """A program that has not been compiled runs in NumPy."""
        run = self._engine.run if self._engine else self._native.evaluate
        if not self._stays_on_gpu:
            return [argument(result) for result in run(self._feeds(params))]
        results = run(self._feeds(params, _gpu.as_tensor))
        return [_gpu.delivered(result, params.get(_OUTPUT.format(at))) for at, result in enumerate(results)]

    def run_async(self, params: Mapping[str, Any], stream: int | None, stream_name: str) -> list[Any]:
        """The work follows what is on the stream with this handle, and precedes what is put there later."""
        if not self._engine or self._engine._compiler.recipe.target != "gpu":
            return self.run(params)
        with _gpu.device().in_order_with(stream or 0):
            return self.run(params)

    @property
    def _stays_on_gpu(self) -> bool:
        return self._engine is not None and not self._engine._compiler.recipe.offload_copy

    def _feeds(self, params: Mapping[str, Any], convert: Callable[[Any], Any] = np.asarray) -> dict[str, Any]:
        """Names that are not parameters are ignored, and a scalar loses its axis."""
        if not isinstance(params, Mapping):
            raise FusileError(f"Parameters are a dict from names to arguments, not a {type(params).__name__}.")
        feeds = {}
        for name, declared in self._inputs:
            if name in params:
                value = convert(params[name])
                feeds[name] = value.reshape(declared.dims) if {value.shape, declared.dims} == {(), (1,)} else value
        return feeds

    def sort(self) -> program:
        return self

    def print(self) -> None:
        print(self)

    def __eq__(self, other: object) -> bool:
        """The order in which independent instructions were added does not count."""
        return isinstance(other, program) and (
            _in_dataflow_order(self._native.main) == _in_dataflow_order(other._native.main)
        )

    def __repr__(self) -> str:
        return str(self._native)


def _in_dataflow_order(native: Module) -> Module:
    ordered = native.copy()
    ending = ordered.seal()
    for at in ancestors(ending):
        ordered.move(at, ending)
    return ordered


def save(p: program, filename: str | os.PathLike[str], format: str = "msgpack") -> None:
    """Writes Fusile's own kind of file, whatever the format."""
    _as_engine(p).save(filename)


def load(filename: str | os.PathLike[str], format: str = "msgpack") -> program:
    return _as_program(api.load(filename))


def save_buffer(p: program) -> bytes:
    return engine_bytes(_as_engine(p)._snapshot())


def load_buffer(buffer: bytes) -> program:
    return _as_program(api._unpickled(bytes(buffer), "The buffer"))


def _as_engine(p: program) -> Engine:
    return p._engine or api.compile(p._native, "ref", offload_copy=False)


def _as_program(engine: Engine) -> program:
    loaded, recipe = program(), engine._compiler.recipe
    loaded._engine = engine
    was_compiled = recipe.offload_copy or recipe.target != "ref"  # `compile` never asks for this pair, and `save` does
    return loaded if was_compiled else loaded._become(loaded._native)

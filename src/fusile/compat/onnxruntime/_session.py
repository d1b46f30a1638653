"""A session is an engine behind ONNX Runtime's ways to call one."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from fusile import api
from fusile.compat.onnxruntime._binding import IOBinding
from fusile.compat.onnxruntime._description import ModelMetadata, NodeArg, node_arg
from fusile.compat.onnxruntime._options import RunOptions, SessionOptions
from fusile.compat.onnxruntime._profiling import Profile
from fusile.compat.onnxruntime._providers import CPU, Provider, first_usable
from fusile.compat.onnxruntime._values import OrtValue
from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    RuntimeException,
)
from fusile.errors import FusileError, NotAModel
from fusile.frontends.onnx.graph import Model
from fusile.ir.dtypes import Array
from fusile.ir.inputs import UnrankedShape
from fusile.ir.shape import OptionalShape
from fusile.runtime.engine import Engine
from fusile.runtime.sources import Source, overridden, with_overridable
from fusile.storage.hub import is_remote
from fusile.targets import Options, find_target

Names = Sequence[str] | None  # None or empty stands for all


class MissingInput(InvalidArgument, ValueError):
    pass


class NodeFailure(InvalidArgument, Fail, RuntimeException):
    """Which of these ONNX Runtime raises depends on the operator."""


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        options._check()
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # optimum reads it
        self._provider = first_usable(providers or (), provider_options or ())
        self._sizes = dict(options._sizes)
        self._profile = Profile(options.profile_file_prefix, self._provider.name) if options.enable_profiling else None
        with self._profile.span("session_initialization") if self._profile else nullcontext():
            self._start(source := self._open(path_or_bytes))
        self._overridable = {name for name, _ in source.outline.overridable} if source.outline else set()
        self._output_places = {name: place for place, (name, _) in enumerate(self._engine.outputs)}
        self._write_profile = self._profile and weakref.finalize(self, self._profile.write)
        if options.optimized_model_filepath:
            from fusile.compat.onnxruntime._copying import copy_model

            copy_model(path_or_bytes, Path(options.optimized_model_filepath))

    def _start(self, source: Source) -> None:
        self._engine = self._overriding = self._compile(source, ())

    def _compile(self, source: Source, overridable: Sequence[str]) -> Engine:
        dimensions = {symbol.name for _, shape in with_overridable(source, overridable) for symbol in shape.symbols}
        sizes = {name: size for name, size in self._sizes.items() if name in dimensions}
        threads = min(max(self._options.intra_op_num_threads, 0), api.MAX_THREADS) or None
        target = find_target(self._provider.target, Options(threads, precision=self._provider.precision))
        try:
            with api.compiling(self._model_path):
                return api.build_engine(source, target, sizes, overridable=overridable)
        except FusileError as error:
            raise Fail(str(error)) from error

    def _engine_for(self, feeds: Mapping[str, Any]) -> Engine:
        """Weights are constants until a call feeds one. Such calls share an engine that takes all that were fed."""
        if not self._overridable or not (fed := feeds.keys() & self._overridable):
            return self._engine
        engine = self._overriding
        if not fed <= (known := set(overridden(engine._source, engine.inputs))):
            self._overriding = engine = self._compile(engine._source, sorted(fed | known))
        return engine

    def _open(self, model: str | os.PathLike[str] | bytes) -> Source:
        try:
            return api.open_cached(model)
        except FusileError as error:
            path = self._model_path
            absent = path is not None and not is_remote(path) and not Path(path).exists()
            kind = NoSuchFile if absent else InvalidProtobuf if isinstance(error, NotAModel) else InvalidGraph
            raise kind(str(error)) from error

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._run(output_names, input_feed, {}, run_options)

    def _run(
        self, names: Names, feeds: Mapping[str, Any], buffers: Mapping[str, Array], options: RunOptions | None
    ) -> list[Any]:
        """The outputs may be written straight into their `buffers`."""
        if unknown := [name for name in names or () if name not in self._output_places]:
            raise InvalidArgument(f"The model has no output {unknown[0]!r}; it gives {list(self._output_places)}.")
        if not isinstance(feeds, Mapping):
            raise InvalidArgument(f"The feed is a dict from names to arrays, not a {type(feeds).__name__}.")
        feeds = {name: value._value if type(value) is OrtValue else value for name, value in feeds.items()}
        engine = self._engine_for(feeds)
        try:
            plain = not (buffers or options or self._profile)
            results = engine.run(feeds) if plain else self._call(engine, feeds, buffers, options)
        except Fail:  # it was terminated
            raise
        except FusileError as error:
            raise _kind_of_failure(engine, feeds)(str(error)) from error
        return [results[self._output_places[name]] for name in names] if names else results

    def _call(
        self, engine: Engine, feeds: Mapping[str, Any], buffers: Mapping[str, Array], options: RunOptions | None
    ) -> list[Any]:
        profile, into = self._profile, {self._output_places[name]: buffer for name, buffer in buffers.items()}
        with options._heeded() if options else nullcontext(), profile.span("model_run") if profile else nullcontext():
            return engine._run_with(feeds, profile.add_kernel if profile else None, into)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the results, `user_data`, and a message that is empty on success."""
        if missing := _missing_inputs(self._engine, input_feed):
            raise MissingInput(f"The feed lacks the inputs {missing}.")

        def report(done: Future[list[Any]]) -> None:
            error = done.exception()
            callback([] if error else done.result(), user_data, str(error) if error else "")

        _workers(os.getpid()).submit(self.run, output_names, dict(input_feed), run_options).add_done_callback(report)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("This IOBinding belongs to another session.")
        iobinding._fill(partial(self._run, options=run_options))

    def end_profiling(self) -> str:
        """The file that it wrote, or "" if there was no profile to end."""
        self._profile = None
        return (self._write_profile and self._write_profile()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(name, shape.substituted(self._sizes)) for name, shape in self._model.graph.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """As the file declares them, or as inferred where it does not."""
        pairs = zip(self._model.graph.outputs, self._engine.outputs, strict=True)
        return [
            node_arg(name, inferred if isinstance(declared, UnrankedShape) else declared.substituted(self._sizes))
            for (name, declared), (_, inferred) in pairs
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [node_arg(name, shape) for name, shape in self._model.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._model.metadata), **self._model.header)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider.name, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} if name == CPU else {"device_id": "0"} for name in self.get_providers()}

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        if (chosen := first_usable(providers or (), provider_options or ())) != self._provider:
            self._provider = chosen
            self._start(self._engine._source)

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    def enable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    @property
    def _model(self) -> Model:
        if (outline := self._engine._source.outline) is None:
            raise InvalidArgument("This file holds a program, not an ONNX model.")
        return outline


def _missing_inputs(engine: Engine, feeds: Mapping[str, Any]) -> list[str]:
    given = {*feeds, *overridden(engine._source, engine.inputs)}
    return [name for name, shape in engine.inputs if name not in given and not isinstance(shape, OptionalShape)]


def _kind_of_failure(engine: Engine, feeds: Mapping[str, Any]) -> type[FusileError]:
    try:
        engine._checked(feeds)
    except FusileError:
        return MissingInput if _missing_inputs(engine, feeds) else InvalidArgument
    return NodeFailure


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """By process, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(os.cpu_count(), "run_async")

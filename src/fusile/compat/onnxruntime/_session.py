"""A session is an engine, with the model's signature spelled as ONNX Runtime spells it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusile import api
from fusile.compat.onnxruntime._options import RunOptions, SessionOptions
from fusile.compat.onnxruntime._providers import CPU, TARGET_OF, Provider, first_usable
from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Model
from fusile.ir.dims import Dim, Size
from fusile.ir.inputs import UnrankedShape
from fusile.ir.shape import OptionalShape, SequenceShape, Shape

_ELEMENT_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        self._provider = first_usable(providers or ())
        threads = max(self._options.intra_op_num_threads, 0) or None
        self._engine = api.compile(path_or_bytes, TARGET_OF[self._provider], threads=threads)
        self._output_places = {name: place for place, (name, _) in enumerate(self._engine.outputs)}
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # kokoro reads it

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all if none is named."""
        if unknown := [name for name in output_names or () if name not in self._output_places]:
            raise InvalidArgument(f"The model has no output {unknown[0]!r}; it gives {list(self._output_places)}.")
        try:
            results = self._engine.run(input_feed)
        except FusileError as error:
            raise InvalidArgument(str(error)) from error
        return [results[self._output_places[name]] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(name, shape) for name, shape in self._model.graph.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """As the file declares them, or as inferred where it does not."""
        pairs = zip(self._model.graph.outputs, self._engine.outputs, strict=True)
        return [
            _node_arg(name, inferred if isinstance(declared, UnrankedShape) else declared)
            for (name, declared), (_, inferred) in pairs
        ]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._model.metadata))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} if name == CPU else {"device_id": "0"} for name in self.get_providers()}

    @property
    def _model(self) -> Model:
        if (outline := self._engine._source.outline) is None:
            raise InvalidArgument("This file holds a program, not an ONNX model.")
        return outline


def _node_arg(name: str, shape: Shape) -> NodeArg:
    tensor = shape.parts[0] if isinstance(shape, OptionalShape) else shape
    return NodeArg(name, _type_name(shape), [_size_name(size) for size in tensor.dims])


def _type_name(shape: Shape) -> str:
    if isinstance(shape, SequenceShape | OptionalShape):
        return f"{'seq' if isinstance(shape, SequenceShape) else 'optional'}({_type_name(shape.parts[0])})"
    return f"tensor({_ELEMENT_NAMES.get(shape.dtype.name, shape.dtype.name.replace('_', ''))})"


def _size_name(size: Size) -> int | str | None:
    if isinstance(size, Dim):
        return size.name or None
    return size if isinstance(size, int) else None

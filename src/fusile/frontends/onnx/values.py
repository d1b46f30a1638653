"""The values in ONNX's test data, each a serialized TensorProto, SequenceProto or OptionalProto."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from fusile.errors import FusileError
from fusile.frontends.onnx.reader import read_tensor
from fusile.ir.shape import OptionalShape, SequenceShape, Shape


def read_value(path: Path, declared: Shape | None) -> tuple[str, Any]:
    """The name that it was saved under, and the value. Only `declared` can tell which message the bytes are."""
    kind: Any = onnx.TensorProto
    if isinstance(declared, SequenceShape | OptionalShape):
        kind = onnx.SequenceProto if isinstance(declared, SequenceShape) else onnx.OptionalProto
    try:
        proto = kind.FromString(path.read_bytes())
        return proto.name, _value(proto, path.parent)
    except (DecodeError, FusileError) as error:
        raise FusileError(f"{str(path)!r} is truncated, or is not a {kind.__name__}: {error}") from None


def _value(proto: Any, folder: Path) -> Any:
    if isinstance(proto, onnx.TensorProto):
        return read_tensor(proto, folder)
    if isinstance(proto, onnx.SequenceProto):
        return [_value(item, folder) for item in (*proto.tensor_values, *proto.sequence_values)]
    held = next((field for field in ("tensor_value", "sequence_value") if proto.HasField(field)), None)
    return held and _value(getattr(proto, held), folder)


def serialized_value(name: str, value: Any, declared: Shape) -> bytes:
    if value is None or isinstance(declared, OptionalShape):
        return onnx.numpy_helper.from_optional(value, name).SerializeToString()
    if isinstance(value, list):
        return onnx.numpy_helper.from_list(value, name).SerializeToString()
    return onnx.numpy_helper.from_array(value, name).SerializeToString()

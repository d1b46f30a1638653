"""The values in ONNX's test data, each a serialized TensorProto, SequenceProto, OptionalProto or MapProto."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fusile.errors import FusileError
from fusile.frontends.onnx.reader import read_tensor
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape

_MESSAGES: dict[type, Any] = {
    SequenceShape: onnx.SequenceProto,
    OptionalShape: onnx.OptionalProto,
    MapShape: onnx.MapProto,
}


def read_value(path: Path, declared: Shape | None) -> tuple[str, Any]:
    """The name that it was saved under, and the value. Only `declared` can tell which message the bytes are."""
    kind = _MESSAGES.get(type(declared), onnx.TensorProto)
    try:
        proto = kind.FromString(path.read_bytes())
        return proto.name, _value(proto, path.parent)
    except (DecodeError, FusileError) as error:
        raise FusileError(f"{str(path)!r} is truncated, or is not a {kind.__name__}: {error}") from None


def _value(proto: Any, folder: Path) -> Any:
    if isinstance(proto, onnx.TensorProto):
        return read_tensor(proto, folder)
    if isinstance(proto, onnx.SequenceProto):
        return [_value(item, folder) for item in (*proto.tensor_values, *proto.sequence_values, *proto.map_values)]
    if isinstance(proto, onnx.MapProto):
        keys = [*proto.keys, *(key.decode(errors="replace") for key in proto.string_keys)]
        values = [item for tensor in proto.values.tensor_values for item in _value(tensor, folder).ravel().tolist()]
        if len(keys) != len(values):
            raise FusileError(f"it has {len(keys)} keys, but {len(values)} values")
        return dict(zip(keys, values, strict=True))
    held = next((field for field in ("tensor_value", "sequence_value") if proto.HasField(field)), None)
    return held and _value(getattr(proto, held), folder)


def _map_proto(name: str, entries: dict[Any, Any], declared: MapShape) -> onnx.MapProto:
    """`numpy_helper.from_dict` refuses an empty one, and takes Python's floats for doubles."""
    key, value = (part.dtype for part in declared.parts)
    values = onnx.numpy_helper.from_list([np.array(item, value) for item in entries.values()])
    keys = [each.encode() if isinstance(each, str) else each for each in entries]
    return onnx.helper.make_map(name, onnx.helper.np_dtype_to_tensor_dtype(key), keys, values)


def serialized_value(name: str, value: Any, declared: Shape) -> bytes:
    if value is None or isinstance(declared, OptionalShape):
        return onnx.numpy_helper.from_optional(value, name).SerializeToString()
    if isinstance(declared, MapShape):
        return _map_proto(name, value, declared).SerializeToString()
    if isinstance(declared, SequenceShape) and declared.parts and isinstance(item := declared.parts[0], MapShape):
        maps = [_map_proto("", entries, item) for entries in value]
        return onnx.helper.make_sequence(name, onnx.SequenceProto.MAP, maps).SerializeToString()
    if isinstance(value, list):
        return onnx.numpy_helper.from_list(value, name).SerializeToString()
    return onnx.numpy_helper.from_array(value, name).SerializeToString()

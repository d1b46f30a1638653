"""The file that `optimized_model_filepath` asks for.

Fusile's optimizations have no form in ONNX, so this is the model as it came, which gives the same results anywhere.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import Fail
from fusile.frontends.onnx.files import load_whole_model
from fusile.storage.archive import replacing
from fusile.storage.hub import read_local


def copy_model(model: str | os.PathLike[str] | bytes, destination: Path) -> None:
    try:
        data = model if isinstance(model, bytes) else _with_own_data(os.fspath(model), destination)
        with replacing(destination) as file:
            file.write(data)
    except OSError as error:
        raise Fail(f"Cannot write the model to {str(destination)!r}: {error.strerror}.") from None


def _with_own_data(model: str, destination: Path) -> bytes:
    """Copies the external data under names that begin with the copy's, since the old ones may be taken there."""
    path, proto = read_local(model, load_whole_model)
    names: dict[str, str] = {}
    for entry in _locations(proto):
        entry.value = names.setdefault(entry.value, f"{destination.name}.{len(names)}.data")
    for old, new in names.items():
        with (path.parent / old).open("rb") as source, replacing(destination.with_name(new)) as copy:
            shutil.copyfileobj(source, copy)
    return proto.SerializeToString()


def _locations(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)

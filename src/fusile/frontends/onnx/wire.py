"""Parsing an ONNX file with its weights left out of the message.

The protobuf library would hold three copies of each: the file's bytes, the message's, and the array's. Here a weight
is read once, straight into its array, and the library gets all other fields.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from fusile.ir.dtypes import UINT8, Array

LFS_POINTER = b"version https://git-lfs"  # how the text begins that Git leaves in place of a large file

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of ModelProto, GraphProto and TensorProto
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def parse_model(file: BinaryIO, length: int, model: Any) -> dict[int, Array]:
    """Fills the ModelProto `model`, and returns its initializers' `raw_data` by their places.

    Raises ValueError, or the library's DecodeError.
    """
    raw_data = {}
    for graph_end in _fields(file, length, _GRAPH, model):
        model.graph.SetInParent()
        for tensor_end in _fields(file, graph_end, _INITIALIZER, model.graph):
            for end in _fields(file, tensor_end, _RAW_DATA, model.graph.initializer.add()):
                raw_data[len(model.graph.initializer) - 1] = data = np.empty(end - file.tell(), UINT8)
                if file.readinto(data) < len(data):  # type: ignore[attr-defined]
                    raise ValueError("the file has shrunk")
    return raw_data


def _fields(file: BinaryIO, end: int, wanted: int, message: Any) -> Iterator[int]:
    """Stops at the start of each field numbered `wanted`, and yields its end. Merges the others into `message`."""
    others = bytearray()
    while file.tell() < end:
        head = bytearray()
        number, kind = divmod(_varint(file, head), 8)
        if kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("unknown wire type")
        value = _FIXED_BYTES.get(kind) or _varint(file, head)
        size = 0 if kind == _VARINT else value
        if (stop := file.tell() + size) > end:
            raise ValueError("a field is longer than its message")
        if (number, kind) == (wanted, _DELIMITED):
            yield stop
        else:
            others += head + file.read(size)
    message.MergeFromString(bytes(others))


def _varint(file: BinaryIO, seen: bytearray) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = file.read(1)
        seen.append(byte)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an endless number")

"""A model's file as a ModelProto, in any of ONNX's encodings. A file of another kind is named for what it is."""

import io
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from fusile.errors import FusileError, NotAModel
from fusile.frontends.onnx.wire import LFS_POINTER, parse_model
from fusile.ir.dtypes import Array

Loaded = tuple[onnx.ModelProto, dict[int, Array]]
"""A model, and the `raw_data` that is left out of its initializers, by their places."""

_HEAD_BYTES = 1 << 16
_CONVERT = "Convert it to ONNX with `python -m tf2onnx.convert {} --output model.onnx`"
_SAVED_MODEL = f"a TensorFlow SavedModel. {_CONVERT.format('--saved-model FOLDER')}"
_OTHER_KINDS = {  # by how they begin
    re.escape(LFS_POINTER): "a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`",
    rb"....TFL3": f"a TensorFlow Lite (TFLite) model. {_CONVERT.format('--tflite FILE')}",
    rb"\x08\x01\x12[\x80-\xff]*[\0-\x7f]\n": _SAVED_MODEL,
    rb'\n.*(\x12\x0bPlaceholder|\x12\x05Const[\x1a"*])|.*\bop: *"(Placeholder|Const)"': (
        f"a TensorFlow GraphDef. {_CONVERT.format('--graphdef FILE --inputs NAMES --outputs NAMES')}"
    ),
    rb"\x89HDF|PK\x03\x04.{26}(metadata|config)\.json": f"a TensorFlow Keras model. {_CONVERT.format('--keras FILE')}",
    rb"PK\x03\x04.{26}[^/]*/data(\.pkl|/0)": "a PyTorch file. Export its module with `torch.onnx.export`",
    rb"....ORTM": "in ONNX Runtime's own format. Use the .onnx file that it was made from",
    rb"(?i)\s*<(!doctype|html)": "a web page, not an ONNX file. Download the raw file",
}


def load_model(source: Path | bytes) -> Loaded:
    """A binary file is read as such whatever its name. The suffix tells which encoding a text is in."""
    if isinstance(source, bytes):
        return _load(io.BytesIO(source), "The model", "")
    try:
        if (source / "saved_model.pb").is_file():
            raise FusileError(f"{str(source)!r} is {_SAVED_MODEL}.")
        with source.open("rb") as file:
            return _load(file if file.seekable() else io.BytesIO(file.read()), repr(str(source)), source.suffix)
    except OSError as error:
        raise FusileError(f"Cannot read the model {str(source)!r}: {error.strerror}.") from None


def load_whole_model(path: Path) -> onnx.ModelProto:
    """With every weight in its place, but for external data."""
    model, raw_data = load_model(path)
    for place, data in raw_data.items():
        model.graph.initializer[place].raw_data = data.tobytes()
    return model


def _load(file: BinaryIO, subject: str, suffix: str) -> Loaded:
    model, length = onnx.ModelProto(), file.seek(0, os.SEEK_END)
    file.seek(0)
    with suppress(DecodeError, ValueError):
        raw_data = parse_model(file, length, model)
        if model.HasField("graph"):
            return model, raw_data
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            raise NotAModel(f"{subject} is {kind}.")
    encoding = onnx.serialization.registry.get_format_from_file_extension(suffix.lower())
    if encoding in (None, "protobuf"):
        raise NotAModel(f"{subject} is truncated, damaged, empty or not an ONNX file.")
    try:
        return _parse_text((head + file.read()).decode("utf-8-sig"), encoding), {}
    except (ValueError, RuntimeError, onnx.parser.ParseError, text_format.Error, json_format.Error) as error:
        cause = " ".join(os.fsdecode(error.args[0] if isinstance(error.args[0], bytes) else str(error)).split())
        raise NotAModel(f"{subject} is not an ONNX model in the {encoding} format: {cause:.300}") from None


def _parse_text(text: str, encoding: str) -> onnx.ModelProto:
    if encoding == "onnxtxt":  # `load_model_from_string` would warn that the format is experimental
        return onnx.parser.parse_model(text)
    return onnx.load_model_from_string(text, encoding)

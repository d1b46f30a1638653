"""Writing a call's results, in the format that a file's suffix names."""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import STRING
from fusile.ir.inputs import TensorInfo
from fusile.tools.json_values import to_json

Named = Sequence[tuple[TensorInfo, Any]]


def _npy(value: Any) -> bytes:
    if not isinstance(value, np.ndarray):
        raise FusileError("Sequences, maps and optionals cannot be written to a NumPy file. Use .json or .pb.")
    np.save(file := io.BytesIO(), value.astype(str) if value.dtype == STRING else value)
    return file.getvalue()


def _npz(values: Named) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:  # `np.savez` would take "file" for its argument
        for (name, _), value in values:
            archive.writestr(f"{name}.npy", _npy(value))
    return file.getvalue()


def _pb(tensor: TensorInfo, value: Any) -> bytes:
    from fusile.frontends.onnx.values import serialized_value

    return serialized_value(tensor.name, value, tensor.shape)


def _json(values: Named) -> bytes:
    return json.dumps({name: to_json(value) for (name, _), value in values}).encode() + b"\n"


_OF_ONE: dict[str, Callable[[TensorInfo, Any], bytes]] = {".npy": lambda _, value: _npy(value), ".pb": _pb}
_OF_ALL: dict[str, Callable[[Named], bytes]] = {".npz": _npz, ".json": _json, "": _npz}


class Writer:
    """It refuses at once what it cannot write, so that no compile is in vain."""

    def __init__(self, destination: str, outputs: int) -> None:
        self._path = path = Path(destination)
        self._suffix = path.suffix.lower()
        self._is_folder = destination.endswith("/") or path.is_dir() or path.name.startswith("test_data_set_")
        if self._is_folder or self._suffix in _OF_ALL:
            return
        if self._suffix not in _OF_ONE:
            raise FusileError(f"Outputs cannot be written as {path.suffix}. Use .npz, .npy, .json, .pb or a folder/.")
        if outputs != 1:
            raise FusileError(f"The model has {outputs} outputs, and a {path.suffix} file holds one. Use .npz.")

    def write(self, inputs: Named, outputs: Named) -> None:
        """A folder gets the inputs too, and so becomes a data set that `verify` takes."""
        if self._is_folder:
            files = {
                self._path / f"{role}_{number}.pb": _pb(*item)
                for role, values in (("input", inputs), ("output", outputs))
                for number, item in enumerate(values)
            }
        elif self._suffix in _OF_ALL:
            files = {self._path: _OF_ALL[self._suffix](outputs)}
        else:
            files = {self._path: _OF_ONE[self._suffix](*outputs[0])}
        try:
            if self._is_folder:
                self._path.mkdir(parents=True, exist_ok=True)
            for path, data in files.items():
                path.write_bytes(data)
        except OSError as error:
            raise FusileError(f"Cannot write {str(self._path)!r}: {error.strerror}.") from None

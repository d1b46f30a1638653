"""Reading files of a model's inputs or outputs: NumPy's, JSON, and ONNX's test data. The suffix names the format."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import STRING, Array
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape
from fusile.tools.json_values import from_json

Values = dict[str, Any]
Role = Literal["input", "output"]


def numbered_files(folder: Path, role: Role) -> list[Path]:
    """A test_data_set_N folder's inputs, or its outputs."""
    return sorted(path for path in folder.glob(f"{role}_*.pb") if _number(path) is not None)


def _number(path: Path) -> int | None:
    found = re.search(r"put_(\d+)$", path.stem)
    return int(found[1]) if found else None


class Reader:
    """Reads values for the inputs, or for the outputs, of one model."""

    def __init__(self, role: Role, signature: Sequence[TensorInfo]) -> None:
        self._role, self._shapes, self._names = role, dict(signature), [name for name, _ in signature]

    def sample(self, path: Path, name: str | None = None) -> Values:
        """`name` is for a file that holds one value."""
        if len(samples := self.samples(path, name)) != 1:
            raise FusileError(f"{str(path)!r} holds {len(samples)} samples, and a run takes one.")
        return samples[0]

    def samples(self, path: Path, name: str | None = None) -> list[Values]:
        """Only JSON can hold several, as a list of objects."""
        try:
            if path.is_dir():
                return [self._data_set(path)]
            match path.suffix.lower():
                case ".pb":
                    return [self._proto(path, name)]
                case ".json":
                    return self._json(path, name)
                case _:
                    return [self._numpy(path, name)]
        except OSError as error:
            raise FusileError(f"Cannot read {str(path)!r}: {error.strerror or error}.") from None

    def _lone(self, path: Path, name: str | None) -> str:
        if name is None and len(self._names) != 1:
            cure = f"as in NAME={path}" if self._role == "input" else "in a .npz file or a JSON object"
            raise FusileError(f"Say which of the {self._role}s {self._names} the file is for, {cure}.")
        return self._names[0] if name is None else name

    def _data_set(self, folder: Path) -> Values:
        if not (files := numbered_files(folder, self._role)):
            inner = min(folder.glob("test_data_set_*"), default=None)
            cure = f" Name one of its data sets, such as {str(inner)!r}." if inner else ""
            raise FusileError(f"The folder {str(folder)!r} has no {self._role}_N.pb file.{cure}")
        values = {name: value for file in files for name, value in self._proto(file, None).items()}
        if len(values) < len(files):
            raise FusileError(f"Two files in {str(folder)!r} are for one {self._role}, by their numbers and names.")
        return values

    def _proto(self, path: Path, name: str | None) -> Values:
        """Without `name`, the one in the file counts. Many files lack it, and then their number gives their place."""
        from fusile.frontends.onnx.values import read_value

        number = _number(path)
        placed = name or (self._names[number] if number is not None and number < len(self._names) else None)
        own, value = read_value(path, self._shapes.get(placed or self._names[0]) if self._names else None)
        if name is None and own in self._shapes:
            return {own: value}
        if placed is None and number is not None:
            raise FusileError(f"{str(path)!r} is for none of the model's {self._role}s, {self._names}.")
        return {self._lone(path, placed): value}

    def _json(self, path: Path, name: str | None) -> list[Values]:
        try:
            content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise FusileError(f"{str(path)!r} is not valid JSON: {error}.") from None
        if not (isinstance(content, list) and content and all(isinstance(item, dict) for item in content)):
            content = [content if isinstance(content, dict) else {self._lone(path, name): content}]
        if unknown := [key for sample in content for key in sample if key not in self._shapes]:
            raise FusileError(f"{unknown[0]!r} in {str(path)!r} is not one of the {self._role}s {self._names}.")
        try:
            return [{key: from_json(key, self._shapes[key], value) for key, value in each.items()} for each in content]
        except FusileError as error:
            raise FusileError(f"In {str(path)!r}: {error}") from None

    def _numpy(self, path: Path, name: str | None) -> Values:
        try:
            with path.open("rb") as file:
                loaded = np.load(file, allow_pickle=False)
                arrays = {self._lone(path, name): loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise FusileError(
                f"{str(path)!r} is truncated, holds Python objects, or is not a .npy, .npz, .pb or .json file."
            ) from None
        return {key: _retyped(array, self._shapes.get(key)) for key, array in arrays.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Values:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it gives {repeated[0]!r} twice")
    return dict(pairs)


def _retyped(array: Array, declared: Shape | None) -> Array:
    """NumPy saves bfloat16 and its kind as plain bytes, and strings at a fixed width."""
    if type(declared) is Shape and declared.dtype.kind == "V" and array.dtype == f"V{declared.dtype.itemsize}":
        return array.view(declared.dtype)
    return array.astype(STRING) if array.dtype.kind == "U" else array

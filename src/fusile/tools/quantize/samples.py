"""Loading and checking the user's samples, and holding some out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import is_float
from fusile.ir.evaluate import fresh_copy
from fusile.ir.inputs import TensorInfo, checked_inputs
from fusile.ir.shape import Shape
from fusile.tools.quantize.images import Preparation, is_image
from fusile.tools.tensor_files import Reader, numbered_files

Sample = Mapping[str, Any]
Data = str | PathLike[str] | Iterable[Sample | str | PathLike[str]]

_HELD_OUT_EVERY = 4
_KINDS_OF_FILE = ("*.np[yz]", "test_data_set_*", "*.pb")


@dataclass(frozen=True)
class Samples:
    """Either list may be empty, and then the other stands in for it."""

    calibration: list[Sample]
    held_out: list[Sample]

    @property
    def for_fitting(self) -> list[Sample]:
        return self.calibration or self.held_out

    @property
    def for_measuring(self) -> list[Sample]:
        return self.held_out or self.calibration

    def with_some_held_out(self) -> "Samples":
        """If none are, the second calibration sample is, and every fourth after it."""
        if self.held_out:
            return self
        if len(self.calibration) < 2:
            raise FusileError("`max_error` is checked on held-out samples: give some, or two or more for calibration.")
        remaining = [sample for index, sample in enumerate(self.calibration) if index % _HELD_OUT_EVERY != 1]
        return Samples(remaining, self.calibration[1::_HELD_OUT_EVERY])


def checked_samples(what: str, data: Data | None, signature: Sequence[TensorInfo], images: Preparation) -> list[Sample]:
    """The samples as arrays of our own, since a generator may fill one buffer again and again."""
    if data is None:
        return []
    items = [data] if isinstance(data, str | PathLike) else data
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        raise FusileError(f"The {what} data is a path or a list of dicts of inputs, not a {type(data).__name__}.")
    samples = chain.from_iterable(
        _loaded(Path(item), signature, images) if isinstance(item, str | PathLike) else [item] for item in items
    )
    checked: list[Sample] = []
    for number, sample in enumerate(samples):
        try:
            values = checked_inputs(signature, sample)
            checked.append({name: _usable(name, value) for (name, _), value in zip(signature, values, strict=True)})
        except FusileError as error:
            raise FusileError(f"Sample {number} of the {what} data: {error}") from None
    if not checked:
        raise FusileError(f"The {what} data is empty: give at least one sample.")
    return checked


def _usable(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_usable(name, item) for item in value]
    if value is not None and is_float(value.dtype) and not np.isfinite(value).all():
        raise FusileError(f"Input {name!r} holds NaN or infinity.")
    return fresh_copy(value)


def _loaded(path: Path, signature: Sequence[TensorInfo], images: Preparation) -> Iterator[Sample]:
    """A file holds one sample, or several along an extra first axis."""
    ranks = {name: shape.rank for name, shape in signature if type(shape) is Shape}
    for file in _sample_files(path):
        if is_image(file):
            yield images.sample(file, signature)
            continue
        for arrays in Reader("input", signature).samples(file):
            if not all(name in ranks and array.ndim == ranks[name] + 1 for name, array in arrays.items()):
                yield arrays
            elif len({len(array) for array in arrays.values()}) == 1:
                yield from (dict(zip(arrays, rows, strict=True)) for rows in zip(*arrays.values(), strict=True))
            else:
                raise FusileError(f"The arrays in {str(file)!r} do not hold the same number of samples.")


def _sample_files(path: Path) -> list[Path]:
    """A data set is one sample. Any other folder stands for its files of one kind, since notes may lie beside them."""
    if not path.is_dir() or numbered_files(path, "input"):
        return [path]
    tensors = (sorted(path.glob(kind)) for kind in _KINDS_OF_FILE)
    return next(filter(None, tensors), None) or sorted(filter(is_image, path.rglob("*"))) or sorted(path.glob("*.json"))

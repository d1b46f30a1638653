"""Tensors as JSON's nested lists. JSON has no NaN or infinity, so those are strings, as in protobuf's mapping."""

import json
import math
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dtypes import STRING, DType, is_float, is_integer, short_name
from fusile.ir.inputs import TensorInfo, UnrankedShape, checked_inputs
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape

_SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(zip(map(str, value), to_json(np.array(list(value.values()))), strict=True))
    if not isinstance(value, np.ndarray):
        return None if value is None else [to_json(item) for item in value]
    if value.dtype.kind == "c":
        raise FusileError("JSON has no complex numbers. Write the results to a .npz file.")
    if not is_float(value.dtype):
        return value.tolist()
    numbers = value.astype(np.float64)
    items = numbers.astype(object)
    for word, number in _SPELLED.items():
        items[np.isnan(numbers) if math.isnan(number) else numbers == number] = word
    return items.tolist()


def from_json(name: str, declared: Shape, value: Any) -> Any:
    """JSON has no types of its own, so the value takes the declared one if it fits."""
    if isinstance(declared, OptionalShape):
        return None if value is None else from_json(name, declared.parts[0], value)
    if isinstance(declared, SequenceShape):
        return [from_json(name, declared.parts[0], item) for item in value] if isinstance(value, list) else value
    if isinstance(declared, MapShape):
        return _map(name, declared, value) if isinstance(value, dict) else value
    items = np.array(value, object)
    items.flat[:] = [_element(name, declared.dtype, item) for item in items.flat]
    [array] = checked_inputs([TensorInfo(name, UnrankedShape(declared.dtype))], {name: items.tolist()})
    if array.size:
        return array
    hidden = (size if isinstance(size, int) else 0 for size in declared.dims[array.ndim :])  # behind an empty axis
    return array.reshape(*array.shape, *hidden)


def _map(name: str, declared: MapShape, entries: dict[str, Any]) -> Any:
    """JSON's keys are strings, whatever they stand for."""
    keys, values = (part.dtype for part in declared.parts)
    typed = {
        int(key) if keys != STRING and key.removeprefix("-").isdecimal() else key: _element(name, values, item)
        for key, item in entries.items()
    }
    return checked_inputs([TensorInfo(name, declared)], {name: typed})[0]


def _element(name: str, dtype: DType, item: Any) -> Any:
    if isinstance(item, list):
        raise FusileError(f"{name!r} has rows of different lengths.")
    if is_float(dtype) and isinstance(item, str):
        item = _SPELLED.get(item, item)
    if is_integer(dtype) and isinstance(item, float) and item.is_integer():
        return int(item)
    if not isinstance(item, str if dtype == STRING else int | float):
        raise FusileError(f"{name!r} holds {json.dumps(item):.40}, which is not a value of {short_name(dtype)}.")
    return item

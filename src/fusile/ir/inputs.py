"""Checking a caller's values against a signature, and reading sizes off them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim, Size, symbols, value_of
from fusile.ir.dtypes import STRING, Array, DType, is_float, is_integer
from fusile.ir.guards import WrongGuess
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape, TupleShape


class TensorInfo(NamedTuple):
    name: str
    shape: Shape


class UnrankedShape(Shape):
    """The shape of an input whose model declares only its type."""

    def substituted(self, values: Mapping[str, Size]) -> Shape:
        return self

    def __repr__(self) -> str:
        return super().__repr__().replace("[]", "[...]")


class DeviceArray:
    """A tensor in a device's memory, as far as checking a call needs it. `np.asarray` fetches its values."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def checked_inputs(signature: Sequence[TensorInfo], feeds: Mapping[str, Any]) -> list[Any]:
    """The caller's values as arrays, in the signature's order."""
    if not isinstance(feeds, Mapping):
        raise FusileError(f"Inputs are a dict from names to arrays, not a {type(feeds).__name__}.")
    if len(feeds) != len(signature) or not all(name in feeds for name, _ in signature):
        names = [name for name, _ in signature]
        missing = [name for name, shape in signature if name not in feeds and not isinstance(shape, OptionalShape)]
        faults = [f"missing input {name!r}" for name in missing]
        faults += [f"unknown input {name!r}" for name in feeds if name not in names]
        if faults:
            raise FusileError(f"The model takes {names}: {', '.join(faults)}.")
    return [_checked(name, shape, feeds.get(name)) for name, shape in signature]


def _checked(name: str, shape: Shape, value: Any) -> Any:
    if type(value) is np.ndarray and shape.admits(value):
        return value
    if isinstance(shape, OptionalShape):
        return None if value is None else _checked(name, shape.parts[0], value)
    if isinstance(shape, SequenceShape):
        if not isinstance(value, list | tuple):
            raise FusileError(f"Input {name!r} is a sequence, so it takes a list of arrays.")
        return [_checked(name, shape.parts[0], item) for item in value]
    if isinstance(shape, MapShape):
        return _checked_map(name, shape, value)
    array = (
        value if isinstance(value, DeviceArray) and value.dtype == shape.dtype else _converted(name, shape.dtype, value)
    )
    if not isinstance(shape, UnrankedShape):
        if array.ndim != shape.rank:
            raise FusileError(f"Input {name!r} has shape {list(array.shape)}, but the model takes {shape}.")
        for axis, (size, dim) in enumerate(zip(array.shape, shape.dims, strict=True)):
            if wanted := _unmet(size, dim):
                raise FusileError(
                    f"Input {name!r} has shape {list(array.shape)}, but axis {axis} of {shape} must be {wanted}."
                )
    return array


def _checked_map(name: str, shape: MapShape, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise FusileError(f"Input {name!r} is a map, so it takes a dict, not a {type(value).__name__}.")
    keys, values = (
        _converted(name, part.dtype, np.fromiter(items, STRING) if part.dtype == STRING else items)
        for part, items in zip(shape.parts, (list(value), list(value.values())), strict=True)
    )
    if values.ndim != 1 or keys.ndim != 1:
        raise FusileError(f"Input {name!r} is {shape}, so each key and each value is a single one.")
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def _unmet(size: int, dim: Size) -> str | None:
    if isinstance(dim, Dim) and not dim.min <= size <= dim.symbol.bounds[1]:
        return f"at least {dim.min}" if dim.max is None else f"in the range {dim.min}..{dim.max}"
    return str(dim) if isinstance(dim, int) and size != dim else None


def _converted(name: str, dtype: DType, value: Any) -> Array:
    """Python's numbers and lists take the declared type if they fit it. An array must have it."""
    try:
        array = np.asarray(value)
        if dtype == STRING and array.dtype.kind in "USO":
            return np.array([_text(item) for item in array.astype(STRING).flat], STRING).reshape(array.shape)
        if array.dtype.newbyteorder("=") == dtype:
            return array.astype(dtype, copy=False)
        kinds = "fiu" if is_float(dtype) else "iu" if is_integer(dtype) else ""
        if not hasattr(value, "dtype") and (array.dtype.kind in kinds or not array.size):
            return np.asarray(value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise FusileError(f"Input {name!r} is not an array of {dtype}: {error}") from None
    raise FusileError(f"Input {name!r} has type {array.dtype}, but the model takes {dtype}.")


def _text(item: object) -> str:
    if not isinstance(item, str | bytes):
        raise TypeError(f"{item!r} is not a string")
    return item if isinstance(item, str) else item.decode()


def paired_dims(shape: Shape, value: Any) -> Iterator[tuple[Size, int]]:
    """Each dimension of `shape` beside its size in `value`."""
    if isinstance(shape, TupleShape):
        for part, item in zip(shape.parts, value, strict=True):
            yield from paired_dims(part, item)
    elif type(shape) is Shape:
        yield from zip(shape.dims, value.shape, strict=True)


def bind_sizes(signature: Sequence[TensorInfo], values: Sequence[Any], sizes: dict[str, int]) -> None:
    """Adds the symbols of the signature to `sizes`."""
    pairs: dict[tuple[Size, int], str] = {}  # a decoder's many inputs have few different ones
    for (name, shape), value in zip(signature, values, strict=True):
        for pair in paired_dims(shape, value):
            pairs.setdefault(pair, name)
    for dim, size in pairs:
        if isinstance(dim, Dim) and dim.name:
            sizes.setdefault(dim.name, size)
    for (dim, size), name in pairs.items():
        if any(symbol.name not in sizes for symbol in symbols(dim)):
            raise FusileError(f"The size {dim} of input {name!r} has a symbol that no input gives on its own.")
        if (wanted := value_of(dim, sizes)) != size:
            raise WrongGuess(f"Input {name!r} has size {size} where its dimension {dim} is {wanted} elsewhere.")

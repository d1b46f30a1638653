"""Inputs from files or from thin air, and outputs to files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim, symbols, value_of
from fusile.ir.dtypes import STRING, Array, is_float
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape


def load_inputs(sources: Sequence[str], signature: Sequence[TensorInfo]) -> dict[str, Array]:
    """Each source is `FILE.npz`, `NAME=FILE.npy`, or `FILE.npy` for a model with one input."""
    names, feeds = [name for name, _ in signature], dict[str, Array]()
    for source in sources:
        name = max((name for name in names if source.startswith(f"{name}=")), key=len, default=None)
        if name is None and "=" in source and not Path(source).exists():
            raise FusileError(f"{source.partition('=')[0]!r} is not one of the model's inputs, {names}.")
        loaded = _load(source if name is None else source[len(name) + 1 :])
        if isinstance(loaded, dict):
            feeds |= loaded
        elif name is None and len(names) != 1:
            raise FusileError(f"Say which of the inputs {names} the file is for, as in NAME={source}.")
        else:
            feeds[names[0] if name is None else name] = loaded
    return feeds


def _load(path: str) -> Array | dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise FusileError(f"Cannot read {path!r}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FusileError(f"{path!r} is truncated, holds Python objects, or is not a .npy or .npz file.") from None


def made_up_inputs(signature: Sequence[TensorInfo], seed: int = 0) -> dict[str, Array]:
    """Normal floats, and zeros and ones for the other types, which are valid as masks and as indices.

    An open size is 1 on a leading axis, and typical elsewhere.
    """
    if odd := [name for name, shape in signature if type(shape) is not Shape or shape.dtype == STRING]:
        raise FusileError(f"Cannot make up the inputs {odd}: they are not tensors of numbers with a known rank.")
    sizes = {symbol.name: symbol.typical for _, shape in signature for symbol in symbols(*shape.dims)}
    leading = (shape.dims[0] for _, shape in signature if shape.rank)
    sizes |= {
        dim.name: min(max(dim.min, 1), sizes[dim.name]) for dim in leading if isinstance(dim, Dim) and not dim.optimals
    }
    random, feeds = np.random.default_rng(seed), {}
    for name, shape in signature:
        dims = [value_of(dim, sizes) for dim in shape.dims]
        try:
            values = random.standard_normal(dims, np.float32) if is_float(shape.dtype) else random.integers(0, 2, dims)
        except (MemoryError, ValueError):
            raise FusileError(f"Input {name!r} of shape {dims} does not fit in memory.") from None
        feeds[name] = np.asarray(values).astype(shape.dtype)
    return feeds


def save_outputs(path: Path, outputs: Sequence[tuple[str, Array]]) -> None:
    """A .npy file takes one output, and any other file is a .npz of all."""
    if not all(isinstance(value, np.ndarray) for _, value in outputs):
        raise FusileError("Sequences and optionals cannot be written to a NumPy file.")
    if path.suffix == ".npy" and len(outputs) != 1:
        raise FusileError(f"The model has {len(outputs)} outputs, and a .npy file holds one. Use .npz.")
    arrays = {name: value.astype(str) if value.dtype == STRING else value for name, value in outputs}
    try:
        if path.suffix == ".npy":
            np.save(path, arrays[outputs[0][0]])
            return
        with zipfile.ZipFile(path, "w") as archive:  # `np.savez` would take an output named "file" for its argument
            for name, value in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, value)
    except OSError as error:
        raise FusileError(f"Cannot write {str(path)!r}: {error.strerror}.") from None

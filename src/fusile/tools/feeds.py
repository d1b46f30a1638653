"""Inputs from files or from thin air."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim, symbols, value_of
from fusile.ir.dtypes import STRING, Array, is_float
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape
from fusile.tools.tensor_files import Reader, Values


def load_inputs(sources: Sequence[str], signature: Sequence[TensorInfo]) -> Values:
    """Each source is `FILE`, `FOLDER`, or `NAME=FILE` for a file of one value. A later one overrides an earlier."""
    names, feeds = [name for name, _ in signature], Values()
    for source in sources:
        name = max((name for name in names if source.startswith(f"{name}=")), key=len, default=None)
        if name is None and "=" in source and not Path(source).exists():
            raise FusileError(f"{source.partition('=')[0]!r} is not one of the model's inputs, {names}.")
        feeds |= Reader("input", signature).sample(Path(source if name is None else source[len(name) + 1 :]), name)
    return feeds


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

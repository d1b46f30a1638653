"""Narrowing a model's declared inputs: by the user's `shapes`, and by what a call shows."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusile.errors import FusileError
from fusile.ir.dims import Dim, Size
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.shape import CompoundShape, SequenceShape, Shape

MAX_OPTIMAL_VARIANTS = 12

ShapeOptions = Mapping[str, int | Dim | Sequence[int | Dim]]


def with_shapes(inputs: Sequence[TensorInfo], shapes: ShapeOptions) -> list[TensorInfo]:
    """`shapes` maps a dimension's name to a size or a `Dim`, or an input's name to its dimensions."""
    declared = dict(inputs)
    names = sorted({symbol.name for shape in declared.values() for symbol in shape.symbols if symbol.name})
    sizes: dict[str, Size] = {}
    for key, value in shapes.items():
        if key in declared and isinstance(value, Sequence):
            declared[key] = _fitted(key, declared[key], value, sizes)
        elif key in names and not isinstance(value, Sequence):
            [size] = Shape("bool", [value]).dims
            sizes[key] = size.renamed(key) if isinstance(size, Dim) and not size.name else size
        else:
            raise FusileError(
                f"Cannot set the shape of {key!r} to {value}: give a size to one of the dimensions {names}, "
                f"or a list of sizes to one of the inputs {list(declared)}."
            )
    given = {key for key, value in shapes.items() if isinstance(value, Sequence)}
    return [TensorInfo(name, shape if name in given else shape.substituted(sizes)) for name, shape in declared.items()]


def _fitted(name: str, declared: Shape, dims: Sequence[int | Dim], sizes: dict[str, Size]) -> Shape:
    """Other inputs that share a named dimension with this one follow it, through `sizes`."""
    shape = Shape(declared.dtype, dims).named_after(name)
    if not isinstance(declared, UnrankedShape):
        if shape.rank != declared.rank or isinstance(declared, CompoundShape):
            raise FusileError(f"Input {name!r} is {declared}, so it cannot have the dimensions {list(dims)}.")
        for old, new in zip(declared.dims, shape.dims, strict=True):
            if isinstance(old, Dim) and old.name:
                sizes.setdefault(old.name, new)
    return shape


def optimal_sizes(inputs: Sequence[TensorInfo]) -> list[dict[str, int]]:
    """The mixes of optimal sizes that get code of their own. If there are too many, the sizes rise together."""
    choices = {symbol.name: symbol.optimals for _, shape in inputs for symbol in shape.symbols if symbol.optimals}
    mixes: Iterable[Sequence[int]] = itertools.product(*choices.values())
    if math.prod(map(len, choices.values())) > MAX_OPTIMAL_VARIANTS:
        steps = range(min(max(map(len, choices.values())), MAX_OPTIMAL_VARIANTS))
        mixes = ([sorted(sizes)[min(step, len(sizes) - 1)] for sizes in choices.values()] for step in steps)
    return [dict(zip(choices, mix, strict=True)) for mix in mixes if mix]


def is_ranked(shape: Shape) -> bool:
    parts = shape.parts if isinstance(shape, CompoundShape) else ()
    return not isinstance(shape, UnrankedShape) and all(map(is_ranked, parts))


def seen_in(inputs: Sequence[TensorInfo], values: Sequence[Any], split_names: bool) -> list[TensorInfo]:
    """The inputs with the ranks that `values` have. With `split_names`, a name with two sizes becomes two."""
    first: dict[Dim, int] = {}

    def fitting(dim: Size, size: int) -> Size:
        if not isinstance(dim, Dim) or not split_names:
            return dim
        if first.setdefault(dim, size) == size:
            return dim
        return fitting(dim.renamed(f"{dim.name}'"), size)

    def narrowed(name: str, shape: Shape, value: Any) -> Shape:
        if isinstance(shape, CompoundShape | UnrankedShape):
            return _ranked(shape, value).named_after(name)
        return Shape.in_order(shape.dtype, map(fitting, shape.dims, value.shape), shape.order)

    return [TensorInfo(name, narrowed(name, shape, value)) for (name, shape), value in zip(inputs, values, strict=True)]


def _ranked(shape: Shape, value: Any) -> Shape:
    if is_ranked(shape):
        return shape
    if isinstance(shape, SequenceShape):
        one_rank = len({item.ndim for item in value or ()}) == 1
        return SequenceShape(_ranked(shape.parts[0], value[0])) if one_rank else shape
    if isinstance(shape, CompoundShape):
        return type(shape)(_ranked(shape.parts[0], value))
    if isinstance(shape, UnrankedShape):
        return Shape(shape.dtype, [Dim()] * (0 if value is None else value.ndim))
    return shape

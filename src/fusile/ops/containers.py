"""Sequences, which are Python lists, and optionals, which are None or their content."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import BOOL, INT64, Array
from fusile.ir.evaluate import fresh_copy
from fusile.ir.inputs import UnrankedShape
from fusile.ir.op import Op
from fusile.ir.shape import CompoundShape, OptionalShape, SequenceShape, Shape
from fusile.ops.declared import Declared


def covering(a: Shape, b: Shape) -> Shape:
    """The tightest shape that describes the values of both. An unnamed dimension stands for any size.

    A sequence or an optional without a part is always empty.
    """
    if isinstance(a, OptionalShape) or isinstance(b, OptionalShape):
        return OptionalShape(*_covering_all([*_content(a), *_content(b)]))
    if isinstance(a, SequenceShape) and isinstance(b, SequenceShape):
        return SequenceShape(*_covering_all([*a.parts, *b.parts]))
    if isinstance(a, CompoundShape) or isinstance(b, CompoundShape) or a.dtype != b.dtype:
        raise FusileError(f"{a} and {b} have different types")
    if a.rank != b.rank or isinstance(a, UnrankedShape) or isinstance(b, UnrankedShape):
        return UnrankedShape(a.dtype)
    return Shape(a.dtype, [x if x == y else Dim() for x, y in zip(a.dims, b.dims, strict=True)])


def _covering_all(shapes: Sequence[Shape]) -> list[Shape]:
    return [reduce(covering, shapes).as_standard()] if shapes else []


def _content(shape: Shape) -> tuple[Shape, ...]:
    return shape.parts if isinstance(shape, OptionalShape) else (shape,)


def _index(position: Array, length: int, operand: int, *, past_end: bool = False) -> int:
    """A position may count from the end."""
    if not -length <= (index := int(position)) < length + past_end:
        raise OperandError(f"position {index} is outside a sequence of {length} items", operand)
    return index


class MakeSequence(Op, name="make_sequence"):
    def infer(self, *items: Shape) -> Shape:
        if any(isinstance(item, CompoundShape) for item in items):
            raise FusileError("the items of a sequence are tensors")
        return SequenceShape(*_covering_all(items))

    def evaluate(self, *items: Array) -> list[Array]:
        return list(items)


class SequenceLength(Op, name="sequence_length"):
    def infer(self, sequence: Shape) -> Shape:
        return Shape(INT64)

    def evaluate(self, sequence: list[Array]) -> int:
        return len(sequence)


class InsertItem(Op, name="insert_item"):
    """`insert_item(sequence, item, position)`; without a position, at the end."""

    def infer(self, sequence: Shape, item: Shape, position: Shape | None = None) -> Shape:
        return covering(sequence, MakeSequence().infer(item))

    def evaluate(self, sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
        index = len(sequence) if position is None else _index(position, len(sequence), 2, past_end=True)
        return [*sequence[:index], item, *sequence[index:]]


class EraseItem(Op, name="erase_item"):
    def infer(self, sequence: Shape, position: Shape) -> Shape:
        return sequence

    def evaluate(self, sequence: list[Array], position: Array) -> list[Array]:
        rest = list(sequence)
        del rest[_index(position, len(sequence), 1)]
        return rest


class ItemRank(Op, name="item_rank"):
    def infer(self, sequence: Shape, position: Shape) -> Shape:
        return Shape(INT64)

    def evaluate(self, sequence: list[Array], position: Array) -> int:
        return sequence[_index(position, len(sequence), 1)].ndim


class Item(Declared, name="item"):
    """`item(sequence, position)`. It is a copy, since whatever reads it may overwrite it."""

    def evaluate(self, sequence: list[Array], position: Array) -> Array:
        return sequence[_index(position, len(sequence), 1)].copy()


@dataclass(frozen=True)
class JoinItems(Declared, name="join_items"):
    """Concatenates a sequence's items `along` an axis, which with `stack` is a new one.

    An item that is empty on that axis may have any other sizes.
    """

    along: int
    stack: bool = False

    def evaluate(self, sequence: list[Array]) -> Array:
        try:
            if self.stack:
                return np.stack(sequence, self.along)
            return np.concatenate([item for item in sequence if item.shape[self.along]] or sequence[:1], self.along)
        except ValueError:
            shapes = [list(shape) for shape in dict.fromkeys(item.shape for item in sequence)]
            raise OperandError(
                f"it cannot join items of the shapes {shapes}" if shapes else "it has no items"
            ) from None


@dataclass(frozen=True)
class SplitItems(Op, name="split_items"):
    """`split_items(x, lengths)`. A scalar is the length of all items but the last; without one, the axis is dropped."""

    axis: int

    def infer(self, x: Shape, lengths: Shape | None = None) -> Shape:
        along = [] if lengths is None else [Dim()]
        return SequenceShape(Shape(x.dtype, [*x.dims[: self.axis], *along, *x.dims[self.axis + 1 :]]))

    def evaluate(self, x: Array, lengths: Array | None = None) -> list[Array]:
        size = x.shape[self.axis]
        if lengths is None:
            return [np.asarray(x.take(index, self.axis), x.dtype) for index in range(size)]
        if not lengths.ndim and lengths > 0:
            ends = np.arange(0, size, int(lengths)) + lengths
        elif lengths.ndim == 1 and lengths.min(initial=0) >= 0 and lengths.sum() == size:
            ends = lengths.cumsum()
        else:
            raise OperandError(f"an axis of size {size} cannot be split into the lengths {lengths.tolist()}", 1)
        return np.split(x, ends, self.axis)[:-1]


class MakeOptional(Op, name="make_optional"):
    def infer(self, *content: Shape) -> Shape:
        return OptionalShape(*(shape.as_standard() for shape in content))

    def evaluate(self, content: Any = None) -> Any:
        return content


class HasContent(Op, name="has_content"):
    def infer(self, optional: Shape) -> Shape:
        return Shape(BOOL)

    def evaluate(self, optional: Any) -> bool:
        return optional is not None


class Content(Declared, name="content"):
    def evaluate(self, optional: Any) -> Any:
        if optional is None:
            raise OperandError("the optional is empty")
        return fresh_copy(optional)

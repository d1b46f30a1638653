"""Sequences and optionals. Those whose contents are known at import leave no instruction behind."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from fusile.builder.indexing import join
from fusile.builder.subgraph import MAX_UNROLLED, check_unrolled
from fusile.builder.value import Value, apply, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Dim, Size
from fusile.ir.dtypes import INT64, is_integer
from fusile.ir.guards import Guard
from fusile.ir.inputs import UnrankedShape
from fusile.ir.op import normalize_axis
from fusile.ir.shape import OptionalShape, SequenceShape, Shape, TupleShape
from fusile.ops import containers
from fusile.ops.control import MapSequence
from fusile.ops.views import Broadcast

_MAX_LISTED = 1024  # items; a split into more is left to the run
_WRONG_TOTAL = "the lengths add up to {}, but the axis has size {}"


@dataclass(frozen=True, eq=False)
class Listed(Value):
    """A sequence whose items are known one by one."""

    items: tuple[Value, ...] = ()


def _listed(items: Iterable[Value]) -> Listed:
    items = tuple(items)
    return Listed(apply(containers.MakeSequence(), *items).instruction, items=items)


def _sequence(value: Value) -> Value:
    if not isinstance(value.shape, SequenceShape):
        raise FusileError(f"it takes a sequence, not {value.shape}")
    return value


def _position(value: Value) -> Value:
    if not is_integer(value.dtype):
        raise FusileError(f"a position is an integer, not {value.shape}")
    return value.reshape()


def _index(position: Value, items: Sequence[Value]) -> int | None:
    """The position, if it is a constant that is in range. Whether it is an error otherwise is for the run to say."""
    index = _position(position).data
    return int(index) % len(items) if index is not None and -len(items) <= index < len(items) else None


def _item_shape(site: Site, sequence: Value, position: Value) -> Shape:
    """If the items differ in rank, this variant is for the rank that the one at `position` has in the present call."""
    assert isinstance(sequence.shape, SequenceShape)
    if not sequence.shape.parts:
        raise FusileError("the sequence is empty")
    [item] = sequence.shape.parts
    if isinstance(item, UnrankedShape):
        return Shape(item.dtype, [Dim()] * int(site.constant(apply(containers.ItemRank(), sequence, position))))
    return item


@imports("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Value:
    """The first item gives the type."""
    return _listed([])


@imports("SequenceConstruct")
def sequence_construct(*items: Value) -> Value:
    return _listed(items)


@imports("SequenceLength")
def sequence_length(sequence: Value) -> Value:
    if isinstance(sequence, Listed):
        return constant(len(sequence.items), INT64)
    return apply(containers.SequenceLength(), _sequence(sequence))


@imports("SequenceAt")
def sequence_at(site: Site, sequence: Value, position: Value) -> Value:
    if isinstance(sequence, Listed) and (index := _index(position, sequence.items)) is not None:
        return sequence.items[index]
    sequence, position = _sequence(sequence), _position(position)
    return site.declare(containers.Item, _item_shape(site, sequence, position), sequence, position)


@imports("SequenceInsert")
def sequence_insert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    if isinstance(sequence, Listed):
        index = len(sequence.items) if position is None else _index(position, sequence.items)
        if index is not None:
            return _listed([*sequence.items[:index], item, *sequence.items[index:]])
    return apply(containers.InsertItem(), _sequence(sequence), item, *([_position(position)] if position else []))


@imports("SequenceErase")
def sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    position = position or constant(-1, INT64)
    if isinstance(sequence, Listed) and (index := _index(position, sequence.items)) is not None:
        return _listed([*sequence.items[:index], *sequence.items[index + 1 :]])
    return apply(containers.EraseItem(), _sequence(sequence), _position(position))


@imports("SplitToSequence")
def split_to_sequence(site: Site, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis, lengths = x.axis(axis), split or constant(1, INT64)
    drops_axis = split is None and not keepdims
    if not is_integer(lengths.dtype) or lengths.rank > 1:
        raise FusileError(f"the lengths are an integer or a vector of them, not {lengths.shape}")
    if (edges := _edges(site, x.dims[axis], lengths)) is None:
        if drops_axis:
            return apply(containers.SplitItems(axis), x)
        if (length := _common_length(x.dims[axis], lengths)) is None:
            return apply(containers.SplitItems(axis), x, lengths)
        count = lengths.dims[0] if lengths.rank else x.dims[axis] // length
        site.assume(Guard(count * length, "==", x.dims[axis], _WRONG_TOTAL))
        return apply(containers.SplitItems(axis), x.reshape(*x.dims[:axis], count, length, *x.dims[axis + 1 :]))
    parts = (x.slice(axis, start, end) for start, end in pairwise(edges))
    return _listed(part.squeeze(axis) if drops_axis else part for part in parts)


def _common_length(size: Size, lengths: Value) -> int | None:
    """The length that all items have, if it is known. A loop over them can then have one body."""
    data = Value(lengths.instruction.inputs[0]).data if isinstance(lengths.instruction.op, Broadcast) else lengths.data
    if data is None or not data.size or (length := int(data.min())) != data.max() or length < 1:
        return None
    return length if lengths.rank or size % length == 0 else None


def _edges(site: Site, size: Size, lengths: Value) -> list[Size] | None:
    """Where each item begins and where the last one ends, if their number is known."""
    if lengths.rank and isinstance(count := lengths.dims[0], int) and count <= _MAX_LISTED:
        edges = list(accumulate([0, *site.sizes(lengths)]))
        site.assume(Guard(edges[-1], "==", size, _WRONG_TOTAL))
        return edges
    if not lengths.rank and lengths.data is not None and isinstance(size, int):
        step = int(lengths.data)
        if step > 0 and size <= step * _MAX_LISTED:
            return [*range(0, size, step), size]
    return None


@imports("ConcatFromSequence")
def concat_from_sequence(site: Site, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Listed) and sequence.items:
        return join(site, [item.unsqueeze(axis) if new_axis else item for item in sequence.items], axis)
    item = _item_shape(site, _sequence(sequence), constant(0, INT64))
    axis = normalize_axis(axis, item.rank + bool(new_axis))
    result = Shape(item.dtype, [*item.dims[:axis], Dim(), *item.dims[axis + (not new_axis) :]])
    return site.declare(partial(containers.JoinItems, axis, bool(new_axis)), result, sequence)


@imports("SequenceMap")
def sequence_map(site: Site, first: Value, *others: Value, body: Graph) -> list[Value]:
    operands = [_sequence(first), *others]
    sequences = [x for x in operands if isinstance(x.shape, SequenceShape)]

    def closed(label: str) -> list[Value]:
        items = [part for x in sequences if isinstance(x.shape, SequenceShape) for part in x.shape.parts]
        if len(items) != len(sequences) or any(isinstance(item, UnrankedShape) for item in items):
            raise FusileError("its items have no one rank")
        step = site.subgraph(items, body, "body")
        mapped = iter(step.inputs)
        inputs = [next(mapped) if x in sequences else step.capture(x) for x in operands]
        result = TupleShape(*map(SequenceShape, step.finish(step.site.inline(body, inputs))))
        op = partial(MapSequence, step.module, len(sequences), label=label)
        return site.declare(op, result, *sequences, *step.captures).parts

    short = all(isinstance(x, Listed) and len(x.items) <= MAX_UNROLLED for x in sequences)
    if not short and (results := site.closed(closed)):
        return results
    if len(lengths := {int(site.constant(sequence_length(x))) for x in sequences}) > 1:
        raise FusileError(f"its sequences have the lengths {sorted(lengths)}")
    check_unrolled(length := lengths.pop())
    steps = []
    for index in range(length):
        inputs = [sequence_at(site, x, constant(index, INT64)) if x in sequences else x for x in operands]
        steps.append(site.inline(body, inputs, f"item{index}"))
    return [_listed(step[at] for step in steps) for at in range(len(body.outputs))]


@dataclass(frozen=True, eq=False)
class Wrapped(Value):
    """An optional that is known to be empty, or known to hold `content`."""

    content: Value | None = None


@imports("Optional")
def optional(x: Value | None = None, *, type: Shape | None = None) -> Value:
    return Wrapped(apply(containers.MakeOptional(), *filter(None, [x])).instruction, content=x)


@imports("OptionalHasElement")
def has_content(x: Value | None = None) -> Value:
    if isinstance(x, Wrapped):
        return constant(x.content is not None)
    if x is None or not isinstance(x.shape, OptionalShape):
        return constant(x is not None)
    return apply(containers.HasContent(), x)


@imports("OptionalGetElement")
def content(site: Site, x: Value) -> Value:
    if not isinstance(x.shape, OptionalShape):
        return x
    if isinstance(x, Wrapped) and x.content:
        return x.content
    if not x.shape.parts:
        raise FusileError("the optional is empty")
    return site.declare(containers.Content, x.shape.parts[0], x)

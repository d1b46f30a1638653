"""Choosing elements by their values. For most, the number chosen is a size that depends on data."""

from fusile.builder.context import Context
from fusile.builder.padding import blank
from fusile.builder.scatter import own_coordinates
from fusile.builder.value import Value, apply, concat, constant, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, maximum, minimum, product
from fusile.ir.dtypes import BOOL, INT64, STRING, UINT8
from fusile.ir.module import Instruction
from fusile.ops.cumulative import CumulativeSum
from fusile.ops.pointwise import Remainder
from fusile.ops.scatter import Pick, Scatter
from fusile.ops.selection import OrderRows, SuppressBoxes, TopIndices, UniqueRows
from fusile.ops.views import Broadcast


def top_k(x: Value, count: Size, axis: int = -1, largest: bool = True) -> list[Value]:
    """The values and their indices, best first."""
    indices = apply(TopIndices(axis, count, largest), x)
    coordinates = own_coordinates(indices.dims)
    coordinates[x.axis(axis)] = indices
    return [apply(Pick(), x, *coordinates), indices]


def _true_places(context: Context, mask: Value) -> Value:
    """The row-major positions of the true elements."""
    length = mask.shape.elements
    flat = mask.reshape(length)
    ones = flat.astype(INT64)
    [count] = context.sizes(ones.sum(0))
    # The nth true element goes to slot n, and all false ones to slot 0, which is then dropped.
    slots = where(flat, apply(CumulativeSum(0), ones), 0)
    return apply(Scatter(), constant(0, INT64).broadcast(count + 1), iota(length), slots).slice(0, 1, count + 1)


def non_zero(context: Context, x: Value) -> Value:
    match x.instruction:
        case Instruction(Broadcast(), [Instruction(Literal(data))]) if data.all():  # an old spelling of Range
            places = iota(x.shape.elements)
        case _:
            places = _true_places(context, x if x.dtype == BOOL else ~x.equals(blank(x)))
    places = places.unsqueeze(0)
    if x.rank < 2:
        return places.slice(0, 0, x.rank)
    rows: list[Value] = []
    for dim in reversed(x.dims[1:]):
        rows.append(apply(Remainder(), places, places.like(dim)))
        places = places / dim
    return concat([places, *reversed(rows)], 0)


def compress(context: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if (condition.dtype, condition.rank) != (BOOL, 1):
        raise FusileError(f"the condition must be a vector of booleans, not {condition.shape}")
    if axis is None:
        x, axis = x.reshape(x.shape.elements), 0
    return x.gather(_true_places(context, condition), axis)


def unique(context: Context, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        x, axis = x.reshape(x.shape.elements), 0
    slices = x.move_axis(axis, 0)
    rows = slices.reshape(slices.dims[0], product(slices.dims[1:]))
    if x.dtype == STRING or rows.data is not None:  # no kernel will run, and NumPy does it in one step
        first, groups, counts = apply(UniqueRows(context.fresh_size(), bool(sorted)), rows).parts
    else:
        first, groups, counts = _equal_rows(context, rows.astype(UINT8) if x.dtype == BOOL else rows)
        if not sorted:
            earliest = apply(TopIndices(0, first.dims[0], largest=False), first)
            first, counts = first.gather(earliest), counts.gather(earliest)
            groups = _placed(iota(first.dims[0]), earliest).gather(groups)
    return [x.gather(first, axis), first, groups, counts]


def _equal_rows(context: Context, rows: Value) -> tuple[Value, Value, Value]:
    """As `UniqueRows`, in ascending order. Among the sorted rows, each that differs from the last begins a group."""
    length, width = rows.dims
    order = apply(TopIndices(0, length, largest=False) if width == 1 else OrderRows(), rows).reshape(length)
    ordered, places = rows.gather(order), iota(length)
    previous = ordered.gather((places - 1).at_least(0))
    differs = ~ordered.equals(previous) & (ordered.equals(ordered) | previous.equals(previous))  # all NaNs are one
    begins = places.equals(0) | (differs.astype(INT64).sum(1).reshape(length) > 0)
    starts = _true_places(context, begins)
    ends = concat([starts, from_sizes([length])], 0).slice(0, 1, starts.dims[0] + 1)
    groups = apply(CumulativeSum(0), begins.astype(INT64)) - 1
    return order.gather(starts), _placed(groups, order), ends - starts


def _placed(numbers: Value, permutation: Value) -> Value:
    return apply(Scatter(), constant(0, INT64).broadcast(*numbers.dims), numbers, permutation)


def suppress_boxes(
    context: Context,
    boxes: Value,
    scores: Value,
    limit: Size,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    centred: bool = False,
) -> Value:
    """Rows of [batch, class, box]. A box is two opposite corners or, if `centred`, its centre and its sizes."""
    if boxes.rank != 3 or scores.rank != 3:
        raise FusileError(f"it takes boxes and scores of rank 3, not {boxes.shape} and {scores.shape}")
    pairs = boxes.reshape(*boxes.dims[:2], 2, 2)
    a, b = pairs.slice(2, 0, 1), pairs.slice(2, 1, 2)
    corners = concat([a - b / 2, a + b / 2] if centred else [a.at_most(b), a.at_least(b)], 2)
    eligible = scores > score_threshold.reshape() if score_threshold else constant(True).broadcast(*scores.dims)
    threshold = (iou_threshold or boxes.like(0)).reshape().astype(boxes.dtype)
    slots = minimum(maximum(limit, 0), boxes.dims[1])
    chosen = apply(SuppressBoxes(slots), corners, scores, eligible, threshold)
    filled = _true_places(context, chosen >= 0).unsqueeze(1)
    rows, classes = filled / slots, filled.like(scores.dims[1])
    return concat(
        [rows / classes, apply(Remainder(), rows, classes), chosen.reshape(chosen.shape.elements).gather(filled)], 1
    )

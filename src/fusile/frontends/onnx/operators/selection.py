"""Operators that choose elements by their values. For most, the number chosen is a size that depends on data."""

from fusile.builder.padding import blank
from fusile.builder.scatter import own_coordinates
from fusile.builder.value import Value, apply, concat, constant, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.registry import Sizes, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.builtins import Literal
from fusile.ir.dims import maximum, minimum, product
from fusile.ir.dtypes import BOOL, INT64
from fusile.ir.module import Instruction
from fusile.ops.cumulative import CumulativeSum
from fusile.ops.pointwise import Remainder
from fusile.ops.scatter import Pick, Scatter
from fusile.ops.selection import SuppressBoxes, TopIndices, UniqueRows
from fusile.ops.views import Broadcast


@imports("TopK")
def top_k(x: Value, k: Sizes | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """The results are always sorted, which `sorted=0` allows. Before opset 10, `k` is an attribute."""
    counts = (k,) if isinstance(k, int) else k
    if len(counts) != 1:
        raise FusileError(f"K must hold one number, not {len(counts)}")
    indices = apply(TopIndices(axis, counts[0], bool(largest)), x)
    coordinates = own_coordinates(indices.dims)
    coordinates[x.axis(axis)] = indices
    return [apply(Pick(), x, *coordinates), indices]


def _true_places(site: Site, mask: Value) -> Value:
    """The row-major positions of the true elements."""
    length = mask.shape.elements
    flat = mask.reshape(length)
    ones = flat.astype(INT64)
    [count] = site.sizes(ones.sum(0))
    # The nth true element goes to slot n, and all false ones to slot 0, which is then dropped.
    slots = where(flat, apply(CumulativeSum(0), ones), 0)
    return apply(Scatter(), constant(0, INT64).broadcast(count + 1), iota(length), slots).slice(0, 1, count + 1)


@imports("NonZero")
def non_zero(site: Site, x: Value) -> Value:
    match x.instruction:
        case Instruction(Broadcast(), [Instruction(Literal(data))]) if data.all():  # an old spelling of Range
            places = iota(x.shape.elements)
        case _:
            places = _true_places(site, x if x.dtype == BOOL else ~x.equals(blank(x)))
    places = places.unsqueeze(0)
    if x.rank < 2:
        return places.slice(0, 0, x.rank)
    rows: list[Value] = []
    for dim in reversed(x.dims[1:]):
        rows.append(apply(Remainder(), places, places.like(dim)))
        places = places / dim
    return concat([places, *reversed(rows)], 0)


@imports("Compress")
def compress(site: Site, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if (condition.dtype, condition.rank) != (BOOL, 1):
        raise FusileError(f"the condition must be a vector of booleans, not {condition.shape}")
    if axis is None:
        x, axis = x.reshape(x.shape.elements), 0
    return x.gather(_true_places(site, condition), axis)


@imports("Unique")
def unique(site: Site, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        x, axis = x.reshape(x.shape.elements), 0
    slices = x.move_axis(axis, 0)
    rows = slices.reshape(slices.dims[0], product(slices.dims[1:]))
    first, groups, counts = apply(UniqueRows(site.fresh_size(), bool(sorted)), rows).parts
    return [x.gather(first, axis), first, groups, counts]


@imports("NonMaxSuppression")
def non_max_suppression(
    site: Site,
    boxes: Value,
    scores: Value,
    limit: Sizes = (),
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if boxes.rank != 3 or scores.rank != 3:
        raise FusileError(f"it takes boxes and scores of rank 3, not {boxes.shape} and {scores.shape}")
    pairs = boxes.reshape(*boxes.dims[:2], 2, 2)
    a, b = pairs.slice(2, 0, 1), pairs.slice(2, 1, 2)
    corners = concat([a - b / 2, a + b / 2] if center_point_box else [a.at_most(b), a.at_least(b)], 2)
    eligible = scores > score_threshold.reshape() if score_threshold else constant(True).broadcast(*scores.dims)
    threshold = (iou_threshold or boxes.like(0)).reshape().astype(boxes.dtype)
    slots = minimum(maximum(limit[0], 0), boxes.dims[1]) if limit else 0
    chosen = apply(SuppressBoxes(slots), corners, scores, eligible, threshold)
    filled = _true_places(site, chosen >= 0).unsqueeze(1)
    rows, classes = filled / slots, filled.like(scores.dims[1])
    return concat(
        [rows / classes, apply(Remainder(), rows, classes), chosen.reshape(chosen.shape.elements).gather(filled)], 1
    )

"""The steps of attention, and rotary embeddings.

Queries, keys and values are [batch, heads, sequence, width]. Scores are [batch, query heads, queries, keys].
"""

import math
from functools import reduce

from fusile.builder.padding import pad_axis
from fusile.builder.precision import widened
from fusile.builder.value import Operand, Value, apply, concat, iota, where
from fusile.errors import FusileError
from fusile.ir.dims import Size, at_most, maximum
from fusile.ir.dtypes import INT64, finite_range
from fusile.ir.guards import Guard
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Tanh
from fusile.ops.scatter import Scatter


def split_heads(x: Value, heads: Size) -> Value:
    """From [batch, sequence, heads * width]. A tensor of rank 4 has its heads already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or at_most(heads, 0):
        raise FusileError(f"{x.shape} cannot be divided into {heads} heads")
    return x.reshape(*x.dims[:2], heads, x.dims[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    batch, heads, length, width = x.dims
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def extend_cache(key: Value, value: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise FusileError("it takes past keys and past values together, or neither")
    return concat([past_key, key], 2), concat([past_value, value], 2)


def write_cache(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """A cache of `total` rows at least. Each entry has its past rows up to its start, then the new ones, then zeros."""
    batch, heads, _, width = new.dims
    if past is None:
        cache = new.like(0).broadcast(batch, heads, total, width)
    else:
        kept = where(iota(past.dims[2]).unsqueeze(1) < starts, past, 0)
        cache = pad_axis(kept, 2, 0, maximum(total - past.dims[2], 0))
    return overwrite_rows(cache, new, starts)


def overwrite_rows(cache: Value, new: Value, starts: Value) -> Value:
    batch, heads, count, _ = new.dims
    rows = starts.squeeze(1) + iota(count)
    return apply(Scatter(), cache, new, iota(batch).unsqueeze(1, 2), iota(heads).unsqueeze(1), rows)


def _grouped_product(rows: Value, shared: Value) -> Value:
    """`rows @ shared`, where each head of `shared` serves a group of neighbouring heads of `rows`."""
    batch, heads, groups = rows.dims[0], rows.dims[1], shared.dims[1]
    if heads == groups:
        return rows @ shared
    if Guard(heads % groups, "==", 0).verdict() is False:
        raise FusileError(f"{heads} query heads cannot share {groups} key and value heads")
    if isinstance(repeat := heads // groups, int) and repeat:
        return apply(MatMul(repeat), rows, shared)
    result = rows.reshape(batch, groups, heads // groups, *rows.dims[2:]) @ shared.unsqueeze(2)
    return result.reshape(batch, heads, *result.dims[3:])


def scaled_scores(query: Value, key: Value, scale: Operand | None) -> Value:
    """In float32 at least. The queries take the scale, since they are few and a half-precision product may overflow."""
    wide = widened(query)
    scaled = wide * (1 / wide.like(query.dims[3]).sqrt() if scale is None else scale)
    return widened(_grouped_product(scaled.astype(query.dtype), key.transpose(0, 1, 3, 2)))


def capped(scores: Value, softcap: float) -> Value:
    return apply(Tanh(), scores / softcap) * softcap if softcap > 0 else scores


def per_batch(vector: Value) -> Value:
    """Integers for each batch entry, ready to broadcast against scores."""
    return vector.astype(INT64).reshape(vector.shape.elements, 1, 1, 1)


def within_window(scores: Value, first_query: Operand, left: int = -1, right: int = -1) -> list[Value]:
    """Conditions that each key lies at most so far left and right of each query. A negative bound is none."""
    distance = iota(scores.dims[3]) - (iota(scores.dims[2]).unsqueeze(1) + first_query)
    return [distance >= -left] * (left >= 0) + [distance <= right] * (right >= 0)


def masked(scores: Value, conditions: list[Value]) -> Value:
    return where(reduce(Value.__and__, conditions), scores, -math.inf) if conditions else scores


def guarded_softmax(scores: Value, axis: int = 3) -> Value:
    """A row in which all is masked gives zeros. In any other, the largest score alone adds 1 to the sum."""
    powers = (scores - scores.max(axis).at_least(finite_range(scores.dtype)[0])).exp()
    return powers * (1 / powers.sum(axis).at_least(1))


def softmax_with_sink(scores: Value, sink: Value) -> Value:
    """The sink is one more score in each row, whose share goes to no value."""
    largest = scores.max(3).at_least(sink)
    powers = (scores - largest).exp()
    return powers / (powers.sum(3) + (sink - largest).exp())


def mix_values(probabilities: Value, value: Value) -> Value:
    return _grouped_product(probabilities.astype(value.dtype), value)


def rotate(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of the first elements of each head, one for each angle of [batch, sequence, pairs]."""
    *outer, width = x.dims
    wide, pairs = widened(x), cos.dims[-1]
    cos, sin = (widened(table).unsqueeze(-3) for table in (cos, sin))
    if interleaved:
        twins = wide.slice(3, 0, 2 * pairs).reshape(*outer, pairs, 2)
        a, b, cos, sin = twins.slice(4, 0, 1), twins.slice(4, 1, 2), cos.unsqueeze(-1), sin.unsqueeze(-1)
    else:
        a, b = wide.slice(3, 0, pairs), wide.slice(3, pairs, 2 * pairs)
    halves = (half.astype(x.dtype) for half in (a * cos - b * sin, a * sin + b * cos))
    turned = concat(halves, -1).reshape(*outer, 2 * pairs)
    return turned if width == 2 * pairs else concat([turned, x.slice(3, 2 * pairs, width)], 3)

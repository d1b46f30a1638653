"""Attention and rotary embeddings: the core that all their spellings share, and ONNX's own operators.

Queries, keys and values are [batch, heads, sequence, width]. Scores are [batch, query heads, queries, keys].
"""

import math
from functools import reduce

from fusile.builder.value import Operand, Value, apply, concat, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.normalization import widened
from fusile.frontends.onnx.operators.padding import pad_axis
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, at_most, minimum
from fusile.ir.dtypes import BOOL, INT64, finite_range
from fusile.ir.guards import Guard
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Tanh
from fusile.ops.reduce import Softmax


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


def scaled_scores(query: Value, key: Value, scale: float | None) -> Value:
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


def softmax(scores: Value) -> Value:
    return apply(Softmax(-1), scores)


def guarded_softmax(scores: Value) -> Value:
    """A row in which all is masked gives zeros. In any other, the largest score alone adds 1 to the sum."""
    powers = (scores - scores.max(3).at_least(finite_range(scores.dtype)[0])).exp()
    return powers / powers.sum(3).at_least(1)


def mix_values(probabilities: Value, value: Value) -> Value:
    return _grouped_product(probabilities.astype(value.dtype), value)


@imports("Attention", since=23)
def attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
) -> list[Value]:
    if qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise FusileError("qk_matmul_output_mode must be 0 to 3, and a window size -1 at least")
    key, value = extend_cache(split_heads(key, kv_num_heads), split_heads(value, kv_num_heads), past_key, past_value)
    raw = scaled_scores(split_heads(query, q_num_heads), key, scale)
    scores = limited = capped(raw, softcap)
    queries, keys = scores.dims[2:]

    first_query: Operand = 0 if past_key is None else past_key.dims[2]
    conditions = []
    if key_counts is not None:
        conditions.append(iota(keys) < per_batch(key_counts))
        first_query = per_batch(key_counts) - queries if past_key is None else first_query
    conditions += within_window(scores, first_query, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None and mask.dtype == BOOL:
        conditions.append(_covering(site, mask, keys, fill=False))
    elif mask is not None:
        scores = scores + _covering(site, mask.astype(scores.dtype), keys, fill=-math.inf)
    scores = widened(masked(scores, conditions), softmax_precision)

    may_be_empty = mask is not None or key_counts is not None or left_window_size >= 0
    probabilities = guarded_softmax(scores) if may_be_empty else softmax(scores)
    y = mix_values(probabilities, value).astype(query.dtype)
    stage = (raw, limited, scores, probabilities)[qk_matmul_output_mode]
    return [merge_heads(y) if query.rank == 3 else y, key, value, stage.astype(query.dtype)]


def _covering(site: Site, mask: Value, keys: Size, fill: float) -> Value:
    """`mask` for all keys. One that is too short hides the rest, though until opset 24 a single column broadcasts."""
    if not mask.rank or (mask.dims[-1] == 1 and site.opset < 24):
        return mask
    if site.opset < 24 and mask.dims[-1] != keys:
        site.assume(Guard(minimum(keys, 2), "<=", mask.dims[-1], "its mask is too short"))
    site.assume(Guard(mask.dims[-1], "<=", keys, "its mask covers {} keys, but there are {}"))
    return pad_axis(mask, mask.rank - 1, 0, keys - mask.dims[-1], fill=mask.like(fill))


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


@imports("RotaryEmbedding", since=23)
def rotary_embedding(
    site: Site,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    turned = rotary_embedding_dim or heads.dims[3]
    site.assume(Guard(2 * cos.dims[-1], "==", turned, "its tables turn {} elements of a head, not {}"))
    if position_ids is not None:
        cos, sin = cos.gather(position_ids), sin.gather(position_ids)
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y

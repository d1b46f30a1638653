"""ONNX's own attention and rotary embedding."""

import math

from fusile.builder.activations import softmax
from fusile.builder.attention import (
    capped,
    extend_cache,
    guarded_softmax,
    masked,
    merge_heads,
    mix_values,
    per_batch,
    rotate,
    scaled_scores,
    split_heads,
    within_window,
)
from fusile.builder.padding import pad_axis
from fusile.builder.value import Operand, Value, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.reader import element_type
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, minimum
from fusile.ir.dtypes import BOOL, FLOAT64
from fusile.ir.guards import Guard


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
    scores = masked(scores, conditions)
    if softmax_precision and element_type(softmax_precision) == FLOAT64:
        scores = scores.astype(FLOAT64)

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

"""ONNX Runtime's attention operators."""

import math
from typing import Any

from fusile.builder.activations import softmax
from fusile.builder.attention import (
    capped,
    extend_cache,
    guarded_softmax,
    masked,
    merge_heads,
    mix_values,
    overwrite_rows,
    per_batch,
    rotate,
    scaled_scores,
    softmax_with_sink,
    split_heads,
    within_window,
    write_cache,
)
from fusile.builder.indexing import split, unstack
from fusile.builder.normalization import rms_normalization
from fusile.builder.precision import widened
from fusile.builder.quantization import matmul_integer
from fusile.builder.value import Value, apply, concat, from_sizes, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import Ints, Sizes, imports, refuse
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size, at_most
from fusile.ir.dtypes import INT64
from fusile.ir.guards import Guard
from fusile.ops.scatter import Pick


def _unpadded(site: Site, mask: Value, scores: Value) -> Value:
    """Which scores a padding mask keeps. It is ones and zeros, or each entry's end, or the ends and then the starts."""
    batch, _, queries, keys = scores.dims
    if mask.rank == 1:
        # Guesses that there are only ends. A call that proves this wrong comes back here with fixed sizes.
        entries = 2 if mask.dims[0] == 2 * batch else 1
        site.assume(Guard(mask.dims[0], "==", entries * batch, "a mask of {} numbers is not supported for {} entries"))
        ends, *starts = split(mask, 0, *[batch] * entries)
        before_end = iota(keys) < per_batch(ends)
        return before_end & (iota(keys) >= per_batch(starts[0])) if starts else before_end
    if mask.rank == 4:  # made for the longest sequence
        return mask.slice(2, keys - queries, keys).slice(3, 0, keys) > 0
    return mask.unsqueeze(*range(1, 5 - mask.rank)) > 0


def _padded_scores(site: Site, scores: Value, mask: Value | None, bias: Value | None, filter_value: float) -> Value:
    """Padding lowers a score by `filter_value`."""
    if bias is not None:
        scores = scores + widened(bias)
    if mask is not None:
        scores = scores + where(_unpadded(site, mask, scores), 0, scores.like(filter_value))
    return scores


def _unidirectional(scores: Value, new_keys: Size) -> Value:
    """The first query stands for the first new key. The last one sees all keys, however many are left."""
    queries, keys = scores.dims[2:]
    [earlier] = within_window(scores, keys - new_keys, right=0)
    last = iota(queries).unsqueeze(1).equals(queries - 1)
    return masked(scores, [earlier if at_most(new_keys, queries) else earlier | last])


def _self_attention(
    site: Site,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths = qkv_hidden_sizes or [projected.dims[-1] // 3] * 3
    site.assume(Guard(sum(widths), "==", projected.dims[-1], "queries, keys and values take {} columns, not {}"))
    query, key, value = (split_heads(part, num_heads) for part in split(projected, 2, *widths))
    if past is not None:
        key, value = extend_cache(key, value, *unstack(past, 0, 2))
    scores = scaled_scores(query, key, scale or None)
    scores = _padded_scores(site, scores, mask, attention_bias, mask_filter_value)
    scores = _unidirectional(scores, query.dims[2]) if unidirectional else scores
    y = merge_heads(mix_values(softmax(scores), value))
    return [y, concat([key.unsqueeze(0), value.unsqueeze(0)], 0)] if site.wants(1) else [y]


@imports("Attention", domain=MICROSOFT)
def projected_attention(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    past_sequence_length: Value | None,
    **settings: Any,
) -> list[Value]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attention(site, projected, mask, past, attention_bias, **settings)


@imports("QAttention", domain=MICROSOFT)
def quantized_attention(
    site: Site,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    weights_zero: Value | None,
    past: Value | None,
    **settings: Any,
) -> list[Value]:
    factor = widened(x_scale).reshape() * widened(weights_scale)
    projected = matmul_integer(x, weights, x_zero, weights_zero).astype(factor.dtype) * factor + widened(bias)
    return _self_attention(site, projected.astype(bias.dtype), mask, past, None, **settings)


@imports("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    site: Site,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Sizes = (),
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """With `past_sequence_length`, the cache has a fixed size, and that many of its rows are filled."""
    refuse(cache_indirection=cache_indirection)
    parts = [part for part in (query, key, value) if part is not None]
    if parts[-1].rank == 5:  # [batch, sequence, heads, parts, width]
        *outer, heads, _, width = (packed := parts.pop()).dims
        parts += [part.reshape(*outer, heads * width) for part in unstack(packed, 3, 3 - len(parts))]
    if len(parts) != 3:
        raise FusileError("it needs queries, keys and values")
    if bias is not None:  # keys and values that come with heads are a cache, to which it has been added
        biases = split(bias, 0, *(part.dims[2] if part.rank == 3 else num_heads * part.dims[3] for part in parts))
        parts = [part + own if part.rank == 3 else part for part, own in zip(parts, biases, strict=True)]
    query, key, value = (split_heads(part, num_heads) for part in parts)
    new_keys = key.dims[2]
    if past_sequence_length and past_key and past_value:
        [filled] = past_sequence_length
        site.assume(Guard(0, "<=", filled, "past_sequence_length cannot be {1}"))
        site.assume(Guard(filled + new_keys, "<=", past_key.dims[2], "{} tokens do not fit a cache for {}"))
        start = per_batch(from_sizes(filled))
        caches = [overwrite_rows(past_key, key, start), overwrite_rows(past_value, value, start)]
        key, value = (cache.slice(2, 0, filled + new_keys) for cache in caches)
    else:
        key, value = caches = list(extend_cache(key, value, past_key, past_value))
    scores = scaled_scores(query, key, scale or None)
    scores = _padded_scores(site, scores, mask, attention_bias, mask_filter_value)
    scores = _unidirectional(scores, new_keys) if unidirectional else scores
    return [merge_heads(mix_values(softmax(scores), value)), *caches, scores.astype(query.dtype)]


@imports("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def attention_of_one_token(
    site: Site,
    query: Value,
    key: Value | None,
    value: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_sequence_length: Sizes | None,
    beam_width: Value | None,
    cache_indirection: Value | None,
    bias: Value | None,
    *,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    **settings: Any,
) -> list[Value]:
    if key is None:
        query, key, value = split(query, 2, *[query.dims[2] // 3] * 3)
    cache = past_key, past_value, past_sequence_length or (), cache_indirection
    return multi_head_attention(site, query, key, value, bias, mask, attention_bias, *cache, **settings)


@imports("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    site: Site,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    """Each batch entry has its own length, and the cache may have room to spare after it."""
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE", k_scale=k_scale, v_scale=v_scale)
    refuse(sliding_window_cache=sliding_window_cache)
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = split(packed, 1, num_heads, kv_num_heads, kv_num_heads)
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if q_norm_weight is not None:
        query, _ = rms_normalization(query, q_norm_weight, -1, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        key, _ = rms_normalization(key, k_norm_weight, -1, k_norm_epsilon or qk_norm_epsilon)

    new, [total] = query.dims[2], site.sizes(total_length)
    site.assume(Guard(key.dims[2], "==", new, "it has {} new keys for {} queries"))
    ends = per_batch(last_positions) + 1
    starts = (ends - (new if query_seqlens is None else per_batch(query_seqlens))).at_least(0)
    if do_rotary:
        if cos is None or sin is None:
            raise FusileError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            positions = (starts + iota(new)).at_most(total - 1).squeeze(1, 2)  # padding must not run off the tables
        elif query_seqlens is None:  # a first prompt counts on from the very first position
            counted = position_ids.slice(0, 0, 1).slice(1, 0, 1) + iota(new)
            positions = where(from_sizes(total).equals(new), counted, position_ids)
        else:
            positions = position_ids
        cos, sin = cos.gather(positions), sin.gather(positions)
        query, key = (rotate(part, cos, sin, rotary_interleaved) for part in (query, key))

    key, value = write_cache(past_key, key, starts, total), write_cache(past_value, value, starts, total)

    scores = capped(scaled_scores(query, key.slice(2, 0, total), scale or None), softcap)
    scores = scores if attention_bias is None else scores + widened(attention_bias).slice(3, 0, total)
    window = within_window(scores, starts, local_window_size - 1, 0 if causal else -1)
    visible = masked(scores, [iota(total) < ends, *window])
    if head_sink is None and smooth_softmax != 1:
        probabilities = guarded_softmax(visible)
    else:
        sink = visible.like(0) if head_sink is None else widened(head_sink).unsqueeze(1, 2)
        probabilities = softmax_with_sink(visible, sink)
    y = merge_heads(mix_values(probabilities, value.slice(2, 0, total)))
    stage = where(visible.equals(-math.inf), 0, scores) if qk_output == 1 else probabilities
    return [y, key, value, stage.astype(y.dtype)]


@imports("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A lone position is that of the first token. Without `num_heads`, the tables tell a head's width."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if position_ids.rank < 2:
        position_ids = (iota(x.dims[-2]) + position_ids.astype(INT64).reshape()).unsqueeze(0)
    heads = split_heads(x, num_heads or x.dims[-1] // (2 * cos.dims[-1]))
    pairs = rotary_embedding_dim // 2 or cos.dims[-1]
    cos, sin = (table.slice(1, 0, pairs).gather(position_ids) for table in (cos, sin))
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y


@imports("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A token has a position in time, height and width. Each pair of a head is turned by one of those."""
    refuse(is_packed_batching=is_packed_batching)
    if len(mrope_section) != 3 or min(mrope_section) < 0:
        raise FusileError(f"its mrope_section holds three lengths, unlike {list(mrope_section)}")
    (time, height, width), pair = mrope_section, iota(sum(mrope_section))
    if mrope_layout:
        turn = pair - pair / 3 * 3
        stream = where(pair < where(turn.equals(1), pair.like(3 * height), 3 * width), turn, 0)
    else:
        stream = (pair >= time).astype(INT64) + (pair >= time + height).astype(INT64)
    positions = position_ids.move_axis(0, -1).gather(stream, 2)
    cos, sin = (apply(Pick(), table, positions, pair) * scale for table in (cos, sin))
    y = rotate(split_heads(x, num_heads or x.dims[-1] // (2 * pair.dims[0])), cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y

"""Decompositions that PyTorch lacks. They are traced like a module's own code, and follow their operators' schemas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the `mask_type` of [batch, keys]; the other kinds broadcast against the scores as they are


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    biases: Tensor,
    out_weights: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Whatever is not 0 in the mask rules a key out."""
    query, key, value = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weights.chunk(3), biases.chunk(3), strict=True)
    )
    scores = (query / math.sqrt(width // heads)) @ key.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    mixed = functional.linear((shares @ value).transpose(1, 2).flatten(2), out_weights, out_bias)
    return mixed, (shares.mean(1) if average_attn_weights else shares) if need_weights else None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    biases: Tensor,
    out_weights: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weights: Tensor,
    up_bias: Tensor,
    down_weights: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = weights, biases, out_weights, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = (functional.gelu if use_gelu else functional.relu)(functional.linear(x, up_weights, up_bias))
        return functional.linear(hidden, down_weights, down_bias)

    for block, scale, shift in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x.contiguous()


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1).contiguous()


def _distances_within(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if isinstance(count := source.numel(), int) and not count:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(x.shape)
    return torch.where(mask, source.flatten()[places], x).contiguous()


def _search_sorted(
    keys: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    """A bisection, whose steps are unrolled. Each probes the key that PyTorch probes, so that NaNs fare alike."""
    if not isinstance(length := keys.shape[-1], int):
        return NotImplemented
    keys = keys if sorter is None else keys.gather(-1, sorter)
    low = torch.zeros(x.shape, dtype=torch.int64, device=x.device)
    high = low + length
    for _ in range(length.bit_length()):
        middle = (low + high) >> 1
        inside = middle.clamp(max=length - 1)
        key = keys.gather(-1, inside) if keys.ndim > 1 else keys.index_select(0, inside.flatten()).view(x.shape)
        beyond = key > x if right or side == "right" else key >= x
        low, high = torch.where(beyond, low, (middle + 1).minimum(high)), torch.where(beyond, middle, high)
    return low.int() if out_int32 else low


def _bucketize(x: Tensor, boundaries: Tensor, **settings: bool) -> Any:
    return _search_sorted(boundaries, x, **settings)  # type: ignore[arg-type]


def _add_summed_products(c: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


_aten = torch.ops.aten
SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    _aten._native_multi_head_attention.default: _multi_head_attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _aten._cdist_forward.default: _distances,
    _aten._pdist_forward.default: _distances_within,
    _aten.masked_scatter.default: _masked_scatter,
    _aten.searchsorted.Tensor: _search_sorted,
    _aten.bucketize.Tensor: _bucketize,
    _aten.addbmm.default: _add_summed_products,
}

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

    for block, *affine in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *affine, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *affine, epsilon)
    return x.contiguous()


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1).contiguous()


def _distances_within(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


_aten = torch.ops.aten
SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    _aten._native_multi_head_attention.default: _multi_head_attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _aten._cdist_forward.default: _distances,
    _aten._pdist_forward.default: _distances_within,
}

"""ONNX Runtime's mixtures of experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusile.builder.activations import gelu, softmax, swish
from fusile.builder.bit_fields import unpack_weights
from fusile.builder.experts import Dispatch, mixture, top_experts
from fusile.builder.indexing import unstack
from fusile.builder.precision import widened
from fusile.builder.quantization import dequantize
from fusile.builder.scatter import gather_elements
from fusile.builder.value import Value, constant, from_sizes, where
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import Constant, imports, refuse
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import product
from fusile.ir.dtypes import (
    UINT8,
    Array,
)
from fusile.ir.guards import Guard

Layer = tuple[Value, Value | None]  # weights of [experts, outputs, inputs], and a bias

_CURVES: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": lambda x: x.at_least(0),
    "relu2": lambda x: x.at_least(0) * x.at_least(0),
    "silu": swish,
    "gelu": partial(gelu, approximate="tanh"),
    "geglu": partial(gelu, approximate="tanh"),
}


def _activation(
    gate: Value,
    up: Value | None,
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    """What lies between an expert's layers. A gated kind without `up` finds it among the columns of `gate`."""
    if activation_type not in (kinds := [*_CURVES, "swiglu"]):
        raise FusileError(f"its activation_type is one of {', '.join(kinds)}, not {activation_type!r}")
    if up is None and activation_type.endswith("glu"):
        rows, width = gate.dims[0], gate.dims[1] // 2
        halves = gate.reshape(rows, 2, width) if swiglu_fusion == 2 else gate.reshape(rows, width, 2).move_axis(2, 1)
        gate, up = unstack(halves, 1, 2)
    if up is None:
        return _CURVES[activation_type](gate)
    if activation_type != "swiglu":
        return _CURVES[activation_type](gate) * up
    if swiglu_limit_after_activation:
        opening = swish(gate, alpha=activation_alpha).at_most(swiglu_limit)
    else:
        opening = swish(gate.at_most(swiglu_limit), alpha=activation_alpha)
    return opening * (up.at_least(-swiglu_limit).at_most(swiglu_limit) + activation_beta)


def _mixed(
    site: Site,
    x: Value,
    choices: Value,
    shares: Value,
    first: Layer,
    last: Layer,
    up: Layer | None,
    settings: dict[str, Any],
) -> Value:
    def expert(dispatch: Dispatch, rows: Value) -> Value:
        def linear(x: Value, layer: Layer) -> Value:
            return dispatch.linear(x, layer[0].move_axis(2, 1), layer[1])

        hidden = _activation(widened(linear(rows, first)), up and widened(linear(rows, up)), **settings)
        return linear(hidden.astype(x.dtype), last)

    tokens = product(x.dims[:-1])
    site.assume(Guard(tokens, "==", choices.dims[0], "it has {} tokens, but routes for {}"))
    return mixture(x.reshape(tokens, x.dims[-1]), choices, shares, expert).reshape(*x.dims)


def _choices(site: Site, logits: Value, weights: Value, count: int) -> Value:
    if (logits.rank, weights.rank) != (2, 3):
        raise FusileError(f"its routes and weights must have ranks 2 and 3, unlike {logits.shape} and {weights.shape}")
    site.assume(Guard(logits.dims[1], "==", weights.dims[0], "it routes to {} experts, but has {}"))
    return top_experts(logits, count)


@imports("MoE", domain=MICROSOFT)
def mixture_of_experts(
    site: Site,
    x: Value,
    logits: Value,
    first: Value,
    first_bias: Value | None,
    last: Value,
    last_bias: Value | None,
    up: Value | None,
    up_bias: Value | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Value:
    """Like ONNX Runtime on a CPU, it ignores `use_sparse_mixer`."""
    choices = _choices(site, logits, first, k)
    shares = gather_elements(site, softmax(widened(logits)), choices, axis=1)
    shares = shares / shares.sum(1) if normalize_routing_weights else shares
    third = None if up is None else (up, up_bias)
    return _mixed(site, x, choices, shares, (first, first_bias), (last, last_bias), third, activation)


@imports("QMoE", domain=MICROSOFT)
def mixture_of_quantized_experts(
    site: Site,
    x: Value,
    logits: Value,
    first: Constant,
    first_scales: Value,
    first_bias: Value | None,
    last: Constant,
    last_scales: Value,
    last_bias: Value | None,
    up: Constant | None,
    up_scales: Value | None,
    up_bias: Value | None,
    first_zeros: Constant | None,
    last_zeros: Constant | None,
    up_zeros: Constant | None,
    router_weights: Value | None,
    *scales_of_floats: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
    **activation: Any,
) -> Value:
    """Without `router_weights`, the shares always add up to 1, as in ONNX Runtime on a CPU."""
    refuse(quant_type=quant_type != "int", weights_prepacked=weights_prepacked == 1)

    def weights(packed: Array, scales: Value, zeros: Array | None, bits: int) -> Value:
        return _dequantized(site, packed, scales.astype(x.dtype), zeros, bits or expert_weight_bits)

    gate = weights(first, first_scales, first_zeros, fc1_expert_weight_bits), first_bias
    down = weights(last, last_scales, last_zeros, fc2_expert_weight_bits), last_bias
    third = None
    if up is not None:
        if up_scales is None:
            raise FusileError("its third weights have no scales")
        third = weights(up, up_scales, up_zeros, fc3_expert_weight_bits), up_bias
    choices = _choices(site, logits, gate[0], k)
    shares = widened(gather_elements(site, router_weights or logits, choices, axis=1))
    if router_weights is None:
        shares = softmax(shares)
    elif normalize_routing_weights:
        shares = where(shares.sum(1).equals(0), 0, shares / shares.sum(1))
    return _mixed(site, x, choices, shares, gate, down, third, activation)


def _dequantized(site: Site, packed: Array, scales: Value, zeros: Array | None, bits: int) -> Value:
    """The scales tell the blocks. With one scale for each output, an expert's zero points are packed together."""
    if bits not in (2, 4, 8) or packed.ndim != 3 or not packed.size or scales.rank not in (2, 3):
        raise FusileError(
            f"it cannot have weights of {list(packed.shape)} and {bits} bits with scales of {scales.shape}"
        )
    (experts, outputs, _), inputs = packed.shape, packed.shape[2] * 8 // bits
    blocks = int(site.constant(from_sizes(product(scales.dims[2:]))))
    if zeros is None:
        zeros = np.full(experts * outputs * blocks, 1 << bits - 1, UINT8)
    else:
        zeros = unpack_weights(zeros, bits, *((experts, outputs) if scales.rank == 2 else (experts * outputs, blocks)))
    levels = constant(unpack_weights(packed, bits, experts * outputs, inputs).reshape(experts, outputs, inputs))
    dims = experts, outputs, blocks
    return dequantize(site, levels, scales.reshape(*dims), constant(zeros.reshape(dims)), 2, -(-inputs // blocks))

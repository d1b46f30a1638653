"""The fused layers that ONNX Runtime's optimizers write into transformers and diffusion models, taken apart again."""

from fusile.builder.activations import gelu, swish
from fusile.builder.indexing import split
from fusile.builder.linear import matmul
from fusile.builder.normalization import group_normalization, layer_normalization, rms_normalization
from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, constant, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import imports
from fusile.ir.dtypes import INT32
from fusile.ops.pointwise import Sigmoid
from fusile.ops.quantize import DequantizeLinear


def _plus(x: Value, *terms: Value | None) -> Value:
    """The sum of those terms that are given, in float32 at least."""
    return sum((widened(term) for term in terms if term is not None), widened(x))


@imports("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias)).astype(x.dtype)


@imports("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias), approximate="tanh").astype(x.dtype)


@imports("GemmFastGelu", domain=MICROSOFT)
def product_and_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(matmul(x, weights), bias)


@imports("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    half = x.dims[-1] // 2
    value, gate = split(_plus(x, bias), -1, half, x.dims[-1] - half)
    return (value * gelu(gate)).astype(x.dtype)


@imports("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _plus(x, bias, skip).astype(x.dtype)


@imports("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    return x + y * (gate if gate_weight is None else apply(Sigmoid(), gate @ gate_weight))


@imports("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1) -> Value:
    return swish((widened(x) * (alpha if scale is None else widened(scale).reshape())).astype(x.dtype))


@imports("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@imports("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_transposed: int, transposed: int) -> Value:
        x = x.move_axis(0, -2) if batch_transposed else x
        return x.move_axis(-2, -1) if transposed and x.rank > 1 else x

    return matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


@imports("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    return [*layer_normalization(total, gamma, beta, -1, epsilon), total.astype(x.dtype)]


@imports("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    y, inverse_deviation = rms_normalization(total, gamma, -1, epsilon)
    mean = inverse_deviation.like(0).broadcast(*inverse_deviation.dims)
    return [y, mean, inverse_deviation, total.astype(x.dtype)]


@imports("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_normalization(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    """Each run of the scale's length is normalized on its own."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise FusileError(f"its activation is silu, swish or sigmoid, not {activation!r}")
    [width] = scale.dims
    y, _ = rms_normalization(x.reshape(*x.dims[:-1], x.dims[-1] // width, width), widened(scale), -1, epsilon)
    opening = apply(Sigmoid(), widened(gate)) if activation == "sigmoid" else swish(widened(gate))
    return (y.reshape(*x.dims) * opening).astype(x.dtype)


@imports("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value, gamma: Value, beta: Value, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Value:
    y = group_normalization(widened(x.move_axis(-1, 1) if channels_last else x), gamma, beta, groups, epsilon)
    y = (swish(y) if activation else y).astype(x.dtype)
    return y.move_axis(1, -1) if channels_last else y


@imports("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """`skip` is like `x`, or has one number for each image and channel."""
    spatial = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    total = _plus(x, skip.unsqueeze(*spatial) if skip.rank == 2 else skip, bias and bias.unsqueeze(0, *spatial))
    y = group_norm(
        total, gamma, beta, activation=activation, groups=groups, channels_last=channels_last, epsilon=epsilon
    )
    return [y.astype(x.dtype), total.astype(x.dtype)]


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if (segments is None) != (segment_ids is None):
        raise FusileError("it takes segments and their embeddings together, or neither")
    batch, length = ids.dims
    total = _plus(
        words.gather(ids),
        positions.gather(position_ids or iota(length)),
        segments.gather(segment_ids) if segments and segment_ids else None,
    )
    counts = constant(0, INT32).broadcast(batch) if mask is None else mask.equals(1).astype(INT32).sum(1).squeeze(1)
    return [layer_normalization(total, gamma, beta, -1, epsilon)[0], counts, total.astype(words.dtype)]


@imports("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """The five tensors' scales come first among the `parameters`, and then their zero points."""

    def real(x: Value, place: int) -> Value:
        return apply(DequantizeLinear(), x, *(each.reshape() for each in parameters[place::5] if each))

    tables = real(words, 0), real(positions, 1), segments and real(segments, 2)
    return embed_layer_normalization(ids, segment_ids, *tables, real(gamma, 3), real(beta, 4), mask, epsilon=epsilon)[
        :2
    ]

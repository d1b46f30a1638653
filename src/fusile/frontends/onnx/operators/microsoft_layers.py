"""The fused layers that ONNX Runtime's optimizers write into transformers, taken apart again."""

from fusile.builder.activations import gelu, swish
from fusile.builder.linear import matmul
from fusile.builder.normalization import layer_normalization, rms_normalization
from fusile.builder.precision import widened
from fusile.builder.value import Value, constant, iota
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.registry import imports
from fusile.ir.dtypes import INT32


def _plus(x: Value, *terms: Value | None) -> Value:
    """The sum of those terms that are given, in float32 at least."""
    return sum((widened(term) for term in terms if term is not None), widened(x))


@imports("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias)).astype(x.dtype)


@imports("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias), approximate="tanh").astype(x.dtype)


@imports("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@imports("FusedMatMul", domain=MICROSOFT)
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


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if words is None or positions is None or gamma is None or (segments is None) != (segment_ids is None):
        raise FusileError("it needs word and position embeddings, gamma, and segment embeddings if there are segments")
    batch, length = ids.dims
    total = _plus(
        words.gather(ids),
        positions.gather(position_ids or iota(length)),
        segments.gather(segment_ids) if segments and segment_ids else None,
    )
    counts = constant(0, INT32).broadcast(batch) if mask is None else mask.equals(1).astype(INT32).sum(1).squeeze(1)
    return [layer_normalization(total, gamma, beta, -1, epsilon)[0], counts, total.astype(words.dtype)]

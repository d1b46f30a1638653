"""Normalization layers. Their statistics are kept in float32 at least, whatever `stash_type` would allow."""

from collections.abc import Sequence

from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.frontends.onnx.reader import stash_dtype
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import product
from fusile.ir.dtypes import FLOAT64, is_float, working_type
from fusile.ops.pointwise import Pow
from fusile.ops.window import SumPool


def per_channel(vector: Value, x: Value) -> Value:
    """`vector`, ready to broadcast along axis 1 of `x`."""
    return vector.reshape(*vector.dims, *[1] * (x.rank - 1 - vector.rank)).astype(x.dtype)


def widened(x: Value, stash_type: int | None = None) -> Value:
    """`x` in the type that its statistics are kept in."""
    if not is_float(x.dtype):
        raise FusileError(f"it takes floats, not {x.shape}")
    return x.astype(FLOAT64 if stash_type and stash_dtype(stash_type) == FLOAT64 else working_type(x.dtype))


def _inverse_root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / ((x * x).mean(*axes) + epsilon).sqrt()


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, then its mean and its inverse deviation."""
    mean = x.mean(*axes)
    centred = x - mean
    inverse_deviation = _inverse_root_mean_square(centred, axes, epsilon)
    return centred * inverse_deviation, mean, inverse_deviation


@imports("BatchNormalization")
def batch_normalization(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """Before opset 14, further outputs are what asks for training."""
    if training_mode or any(site.node.outputs[1:]):
        raise FusileError("training is not supported")
    wide = widened(x)
    scale, bias, mean, variance = (per_channel(vector, wide) for vector in (scale, bias, mean, variance))
    return ((wide - mean) * (scale / (variance + epsilon).sqrt()) + bias).astype(x.dtype)


@imports("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, *statistics = _standardized(widened(x, stash_type), range(x.axis(axis), x.rank), epsilon)
    y = y.astype(scale.dtype) * scale
    return [y if bias is None else y + bias, *(value.astype(stash_dtype(stash_type)) for value in statistics)]


@imports("RMSNormalization", "SimplifiedLayerNormalization")
@imports("SimplifiedLayerNormalization", domain="com.microsoft")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """ONNX Runtime's name for it has a second output."""
    wide = widened(x, stash_type)
    inverse = _inverse_root_mean_square(wide, range(x.axis(axis), x.rank), epsilon)
    return [(wide * inverse).astype(scale.dtype) * scale, inverse.astype(stash_dtype(stash_type))]


@imports("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y, _, _ = _standardized(widened(x), range(2, x.rank), epsilon)
    return (y * per_channel(scale, y) + per_channel(bias, y)).astype(x.dtype)


@imports("GroupNormalization")
def group_normalization(
    site: Site, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Before opset 21, a whole group shares one scale and one bias."""
    if num_groups < 1 or x.rank < 2:
        raise FusileError(f"{x.shape} cannot be divided into {num_groups} groups")
    members = x.dims[1] // num_groups
    groups = widened(x, stash_type).reshape(x.dims[0], num_groups, members, *x.dims[2:])
    y, _, _ = _standardized(groups, range(2, groups.rank), epsilon)
    scale, bias = (per_channel(v.reshape(num_groups, members) if site.opset >= 21 else v, y) for v in (scale, bias))
    return (y * scale + bias).astype(x.dtype).reshape(*x.dims)


@imports("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide, axes = widened(x), axes or tuple(range(x.rank))
    centred = wide - wide.mean(*axes)
    return (centred / ((centred * centred).mean(*axes).sqrt() + epsilon)).astype(x.dtype)


def raised(x: Value, p: float) -> Value:
    """`|x| ** p`, a term of an Lp norm."""
    if p <= 0:
        raise FusileError(f"p must be positive, not {p}")
    return abs(x) if p == 1 else x * x if p == 2 else apply(Pow(), abs(x), x.like(p))


def root(total: Value, p: float) -> Value:
    return total if p == 1 else total.sqrt() if p == 2 else apply(Pow(), total, total.like(1 / p))


@imports("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = widened(x)
    norm = root(raised(wide, p).sum(axis), p)
    return where(norm.equals(0), 0, wide / norm).astype(x.dtype)


@imports("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    wide = widened(x)
    squares = (wide * wide).reshape(x.dims[0], 1, x.dims[1], product(x.dims[2:]))  # the channels become a spatial axis
    sums = apply(SumPool(window=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0)), squares).reshape(*x.dims)
    return (wide * apply(Pow(), sums * (alpha / size) + bias, wide.like(-beta))).astype(x.dtype)

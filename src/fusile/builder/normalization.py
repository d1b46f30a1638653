"""Normalization layers. Their statistics are kept in float32 at least."""

from collections.abc import Sequence

from fusile.builder.precision import widened
from fusile.builder.reductions import raised, root
from fusile.builder.value import Value, apply, where
from fusile.errors import FusileError
from fusile.ir.dims import product
from fusile.ops.pointwise import Pow
from fusile.ops.window import SumPool


def per_channel(vector: Value, x: Value) -> Value:
    """`vector`, ready to broadcast along axis 1 of `x`."""
    return vector.reshape(*vector.dims, *[1] * (x.rank - 1 - vector.rank)).astype(x.dtype)


def _inverse_root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / ((x * x).mean(*axes) + epsilon).sqrt()


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, then its mean and its inverse deviation."""
    mean = x.mean(*axes)
    centred = x - mean
    inverse_deviation = _inverse_root_mean_square(centred, axes, epsilon)
    return centred * inverse_deviation, mean, inverse_deviation


def batch_normalization(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    wide = widened(x)
    scale, bias, mean, variance = (per_channel(vector, wide) for vector in (scale, bias, mean, variance))
    return ((wide - mean) * (scale / (variance + epsilon).sqrt()) + bias).astype(x.dtype)


def layer_normalization(x: Value, scale: Value | None, bias: Value | None, axis: int, epsilon: float) -> list[Value]:
    """Over the axes from `axis` on. After the result come the mean and the inverse deviation."""
    y, *statistics = _standardized(widened(x), range(x.axis(axis), x.rank), epsilon)
    y = y.astype(x.dtype) if scale is None else y.astype(scale.dtype) * scale
    return [y if bias is None else y + bias, *statistics]


def rms_normalization(x: Value, scale: Value | None, axis: int, epsilon: float) -> list[Value]:
    """Like `layer_normalization`, without a mean."""
    wide = widened(x)
    inverse = _inverse_root_mean_square(wide, range(x.axis(axis), x.rank), epsilon)
    return [
        (wide * inverse).astype(x.dtype) if scale is None else (wide * inverse).astype(scale.dtype) * scale,
        inverse,
    ]


def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y, _, _ = _standardized(widened(x), range(2, x.rank), epsilon)
    return (y * per_channel(scale, y) + per_channel(bias, y)).astype(x.dtype)


def group_normalization(
    x: Value, scale: Value, bias: Value, groups: int, epsilon: float, shared: bool = False
) -> Value:
    """Each channel has its scale and bias, unless they are `shared` by a whole group."""
    if groups < 1 or x.rank < 2:
        raise FusileError(f"{x.shape} cannot be divided into {groups} groups")
    members = x.dims[1] // groups
    grouped = widened(x).reshape(x.dims[0], groups, members, *x.dims[2:])
    y, _, _ = _standardized(grouped, range(2, grouped.rank), epsilon)
    scale, bias = (per_channel(v if shared else v.reshape(groups, members), y) for v in (scale, bias))
    return (y * scale + bias).astype(x.dtype).reshape(*x.dims)


def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = widened(x)
    norm = root(raised(wide, p).sum(axis), p)
    return where(norm.equals(0), 0, wide / norm).astype(x.dtype)


def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    wide = widened(x)
    squares = (wide * wide).reshape(x.dims[0], 1, x.dims[1], product(x.dims[2:]))  # the channels become a spatial axis
    sums = apply(SumPool(window=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0)), squares).reshape(*x.dims)
    return (wide * apply(Pow(), sums * (alpha / size) + bias, wide.like(-beta))).astype(x.dtype)

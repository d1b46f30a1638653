"""Normalization layers. Their statistics are kept in float32 at least."""

from fusile.errors import FusileError
from fusile.frontend.registry import imports
from fusile.frontend.value import Value
from fusile.ir.dtypes import working_type


def per_channel(vector: Value, x: Value) -> Value:
    """`vector`, ready to broadcast along axis 1 of `x`."""
    return vector.reshape(*vector.dims, *[1] * (x.rank - 1 - vector.rank)).astype(x.dtype)


@imports("BatchNormalization")
def batch_normalization(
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
    if training_mode:
        raise FusileError("training is not supported")
    wide = x.astype(working_type(x.dtype))
    scale, bias, mean, variance = (per_channel(vector, wide) for vector in (scale, bias, mean, variance))
    return ((wide - mean) * (scale / (variance + epsilon).sqrt()) + bias).astype(x.dtype)


@imports("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    wide = x.astype(working_type(x.dtype))
    axes = range(x.axis(axis), x.rank)
    mean = wide.mean(*axes)
    centred = wide - mean
    inverse_deviation = 1 / ((centred * centred).mean(*axes) + epsilon).sqrt()
    y = (centred * inverse_deviation).astype(x.dtype) * scale
    return [y if bias is None else y + bias, mean, inverse_deviation]

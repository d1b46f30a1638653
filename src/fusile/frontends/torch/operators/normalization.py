"""Normalization layers."""

import numpy as np

from fusile.builder import normalization
from fusile.builder.precision import widened
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.torch.registry import imports
from fusile.ir.shape import Dims


def _affine(x: Value, scale: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return scale or x.like(1).broadcast(x.dims[1]), bias or x.like(0).broadcast(x.dims[1])


@imports("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(x: Value, scale: Value | None, bias: Value | None, mean: Value, variance: Value, *, eps: float) -> Value:
    return normalization.batch_normalization(x, *_affine(x, scale, bias), mean, variance, eps)


@imports("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    x: Value, scale: Value | None, bias: Value | None, training: bool, *, eps: float
) -> Value:
    """PyTorch spells an instance norm as this, with the batch among the channels."""
    if not training:
        raise FusileError("it has no statistics")
    channels_first = x.move_axis(1, 0).unsqueeze(0)
    return (
        normalization.instance_normalization(channels_first, *_affine(x, scale, bias), epsilon=eps)
        .squeeze(0)
        .move_axis(0, 1)
    )


@imports("native_layer_norm")
def layer_norm(x: Value, dims: Dims, scale: Value | None, bias: Value | None, epsilon: float) -> list[Value]:
    x = widened(x)
    scale, bias = (each and each.astype(x.dtype) for each in (scale, bias))
    return normalization.layer_normalization(x, scale, bias, -len(dims), epsilon)


@imports("rms_norm")
def rms_norm(x: Value, dims: Dims, scale: Value | None, epsilon: float | None) -> Value:
    x = widened(x)
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    return normalization.rms_normalization(x, scale and scale.astype(x.dtype), -len(dims), epsilon)[0]


@imports("native_group_norm")
def group_norm(x: Value, scale: Value | None, bias: Value | None, *, group: int, eps: float) -> Value:
    return normalization.group_normalization(x, *_affine(x, scale, bias), group, eps)

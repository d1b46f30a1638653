"""Normalization layers. A `stash_type` may widen their statistics, but never narrows them."""

from fusile.builder import normalization
from fusile.builder.precision import widened
from fusile.builder.value import Value
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import MICROSOFT
from fusile.frontends.onnx.reader import stash_dtype
from fusile.frontends.onnx.registry import Ints, imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dtypes import FLOAT64

imports("InstanceNormalization")(normalization.instance_normalization)
imports("LpNormalization")(normalization.lp_normalization)
imports("LRN")(normalization.local_response_normalization)


def _stashed(x: Value, stash_type: int) -> Value:
    return widened(x).astype(FLOAT64) if stash_dtype(stash_type) == FLOAT64 else x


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
    return normalization.batch_normalization(x, scale, bias, mean, variance, epsilon)


@imports("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, *statistics = normalization.layer_normalization(_stashed(x, stash_type), scale, bias, axis, epsilon)
    return [y, *(value.astype(stash_dtype(stash_type)) for value in statistics)]


@imports("RMSNormalization", "SimplifiedLayerNormalization")
@imports("SimplifiedLayerNormalization", domain=MICROSOFT)
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """ONNX Runtime's name for it has a second output."""
    y, inverse = normalization.rms_normalization(_stashed(x, stash_type), scale, axis, epsilon)
    return [y, inverse.astype(stash_dtype(stash_type))]


@imports("GroupNormalization")
def group_normalization(
    site: Site, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = normalization.group_normalization(
        _stashed(x, stash_type), scale, bias, num_groups, epsilon, shared=site.opset < 21
    )
    return y.astype(x.dtype)


@imports("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide, axes = widened(x), axes or tuple(range(x.rank))
    centred = wide - wide.mean(*axes)
    return (centred / ((centred * centred).mean(*axes).sqrt() + epsilon)).astype(x.dtype)

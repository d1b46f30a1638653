"""What takes a layer's place in each mode. It is all plain operators, which a target folds into its integer kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import FLOAT32, UINT8, Array, DType, finite_range
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Add, Convert, Div, Max, Min, Neg, Sub
from fusile.ops.quantize import DequantizeLinear, QuantizeLinear
from fusile.ops.reduce import ReduceMax, ReduceMin
from fusile.ops.views import Reshape
from fusile.ops.window import Convolution
from fusile.tools.quantize.calibration import Statistics
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.rounding import FLOAT8, Rounded, to_float8, to_int8, to_uint4, usable_scale

Transform = Callable[[Instruction], Instruction]

_UINT8_STEPS = 255
_UNSATURATING_LIMIT = 64  # two such weights times 255 fit the 16 bits in which AVX2 adds them
LEAST_GROUP = 8


@dataclass(frozen=True)
class Replacement:
    format: str
    weight_error: float
    build: Transform  # from the layer's input to its result
    stored_input: Transform | None = None  # the input as the layer stores it, where others may read that instead


def static_int8(layer: Layer, seen: Statistics) -> Replacement:
    """Inputs are uint8, over the calibrated range."""
    low, high = seen.range
    scale = usable_scale(high / _UINT8_STEPS - low / _UINT8_STEPS)
    zero = np.rint(-low / scale).astype(UINT8)

    def stored(x: Instruction) -> Instruction:
        return _through(UINT8, x, _literal(scale), _literal(zero))

    rounded = to_int8(_by_channel(layer), _UNSATURATING_LIMIT)
    return _product(layer, "int8", rounded, stored, _mean_shift(layer, rounded, seen), shares_input=True)


def static_float8(layer: Layer, seen: Statistics) -> Replacement:
    scale = usable_scale(max(map(abs, seen.range)) / finite_range(FLOAT8)[1])
    rounded = to_float8(_by_channel(layer))
    return _product(
        layer, "fp8", rounded, lambda x: _through(FLOAT8, x, _literal(scale)), _mean_shift(layer, rounded, seen)
    )


def dynamic_int8(layer: Layer) -> Replacement:
    """Inputs are uint8, over a range that each call finds: for each row of a matrix, and for a convolution in all."""

    def stored(x: Instruction) -> Instruction:
        axes = tuple(range(x.shape.rank)) if isinstance(layer.core.op, Convolution) else (layer.channel_axis,)
        nought, tiny = _literal(np.float32(0)), _literal(np.finfo(FLOAT32).tiny)
        low, high = Min()(ReduceMin(axes)(x), nought), Max()(ReduceMax(axes)(x), nought)
        scale = Max()(Div()(Sub()(high, low), _literal(np.float32(_UINT8_STEPS))), tiny)
        return _through(UINT8, x, scale, QuantizeLinear(UINT8)(Neg()(low), scale))

    return _product(layer, "int8", to_int8(_by_channel(layer), _UNSATURATING_LIMIT), stored)


def weights_only(layer: Layer, bits: int, group_size: int | None) -> Replacement:
    """Groups run along a matrix product's depth. Where there can be none, weights are int8 with a scale per channel."""
    weights = _by_channel(layer)
    sizes = range(min(group_size or 0, weights.shape[1]), LEAST_GROUP - 1, -1)
    size = next((size for size in sizes if weights.shape[1] % size == 0), None)
    if size is None or isinstance(layer.core.op, Convolution):
        return _product(layer, "int8", to_int8(weights))
    groups = weights.reshape(len(weights), -1, size)
    return _product(layer, f"int{bits}", to_uint4(groups) if bits == 4 else to_int8(groups))


def int8_table(layer: Layer) -> Replacement:
    """Rows are dequantized after they are looked up."""
    rounded = to_int8(layer.weights)

    def build(indices: Instruction) -> Instruction:
        steps, scales = (layer.core.reading(_literal(table), indices) for table in rounded.operands)
        return _as(layer.core.dtype, DequantizeLinear()(steps, scales))

    return Replacement("int8", _error(rounded.values, layer.weights), build)


def narrow_floats(layer: Layer, mode: str, dtype: DType) -> Replacement:
    """What `lower_precision` makes of the layer."""
    with np.errstate(over="ignore"):
        error = _error(layer.weights.astype(dtype).astype(FLOAT32), layer.weights)

    def build(x: Instruction) -> Instruction:
        operands = [x if each is layer.input else each.op() for each in layer.core.inputs]
        y = layer.core.reading(*(_as(dtype, each) if each.dtype == layer.core.dtype else each for each in operands))
        return _with_bias(layer, _as(FLOAT32, y))

    return Replacement(mode, error, build)


def _by_channel(layer: Layer) -> Array:
    """The weights, with a row for each channel of the result."""
    weights = layer.weights
    return weights.reshape(len(weights), -1) if isinstance(layer.core.op, Convolution) else weights.T.copy()


def _product(
    layer: Layer,
    format: str,
    rounded: Rounded,
    stored: Transform = lambda x: x,
    shift: Array | None = None,
    shares_input: bool = False,
) -> Replacement:
    dims = layer.weights.shape
    if isinstance(layer.core.op, Convolution):
        operands = [rounded.steps.reshape(dims), rounded.scales.reshape(-1, *[1] * (len(dims) - 1))]
    else:
        operands = [np.moveaxis(part, 0, -1).copy() for part in rounded.operands]

    def build(x: Instruction) -> Instruction:
        weights = DequantizeLinear()(*map(_literal, operands))
        weights = weights if weights.dims == dims else Reshape(dims)(weights)
        return _with_bias(layer, layer.core.reading(stored(_as(FLOAT32, x)), weights), shift)

    error = _error(rounded.values.ravel(), _by_channel(layer).ravel())
    return Replacement(format, error, build, stored if shares_input else None)


def _mean_shift(layer: Layer, rounded: Rounded, seen: Statistics) -> Array:
    """What rounding the weights takes from each channel on average. The bias gives it back."""
    groups = layer.core.op.groups if isinstance(layer.core.op, Convolution) else 1
    means = seen.channel_means.reshape(groups, 1, -1)
    lost = (_by_channel(layer) - rounded.values).reshape(groups, len(rounded.steps) // groups, means.shape[-1], -1)
    return np.asarray((lost.sum(-1) * means).sum(-1), FLOAT32).reshape(layer.channel_dims)


def _with_bias(layer: Layer, y: Instruction, shift: Array | None = None) -> Instruction:
    terms = [] if shift is None else [shift]
    if layer.bias:
        terms += [each.op.evaluate().astype(FLOAT32) for each in layer.bias.inputs if each is not layer.core]
    return _as(layer.core.dtype, Add()(y, _literal(sum(terms))) if terms else y)


def _through(dtype: DType, x: Instruction, *scale_and_zero: Instruction) -> Instruction:
    return DequantizeLinear()(QuantizeLinear(dtype)(x, *scale_and_zero), *scale_and_zero)


def _as(dtype: DType, x: Instruction) -> Instruction:
    return x if x.dtype == dtype else Convert(dtype)(x)


def _literal(data: ArrayLike) -> Instruction:
    return Literal(np.asarray(data))()


def _error(actual: Array, expected: Array) -> float:
    peak = max(expected.max(), -expected.min()) or 1  # keeps the squares in range
    return float(np.linalg.norm((actual - expected) / peak) / (np.linalg.norm(expected / peak) or 1))

"""What takes a layer's place. It is all plain operators, which a target folds into its integer kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fusile.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from fusile.ir.module import Instruction
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Add, Convert, Mul
from fusile.ops.quantize import DequantizeLinear
from fusile.ops.views import Reshape, Slice
from fusile.tools.quantize.balancing import without
from fusile.tools.quantize.compensation import compensated
from fusile.tools.quantize.inputs import Storage, Transform, literal
from fusile.tools.quantize.layers import Layer
from fusile.tools.quantize.rounding import Format, Rounded, round_to_nearest
from fusile.tools.quantize.statistics import Moments


@dataclass(frozen=True)
class Replacement:
    format: str
    weight_error: float
    build: Transform  # from the layer's input to its result
    stored_input: Transform | None = None  # the input as the layer stores it, where others may read that instead


@dataclass(frozen=True)
class Scheme:
    format: Format
    group: int | None  # how many weights share a scale, unless a channel's do
    storage: Storage
    is_static: bool = False  # then the inputs are expected to be like the samples, even in their means


def joined_weights(family: Sequence[Layer]) -> Array:
    """The family's distinct matrices as one wide stack."""
    return np.concatenate([layer.matrices for layer in _distinct(family)], axis=2)


def _distinct(family: Sequence[Layer]) -> list[Layer]:
    return list({layer.constant.op: layer for layer in family}.values())


def products(
    family: Sequence[Layer], weights: Array, scheme: Scheme, moments: Moments | None
) -> dict[Layer, Replacement]:
    """`weights` are the family's, joined."""
    given = scheme.storage.factors
    factors = np.broadcast_to(FLOAT32.type(1) if given is None else given, weights.shape[:2])
    column, weights = factors[..., np.newaxis], without(scheme.storage.exact, weights)
    rounded = _rounded(weights * column, scheme, moments, factors)
    kept, shifts = rounded.values / column, None
    if moments and scheme.is_static:  # the bias gives back what centring takes, and what rounding takes on average
        moved = moments.means - (0 if scheme.storage.centres is None else scheme.storage.centres)
        shifts = (moments.means[:, np.newaxis] @ weights - moved[:, np.newaxis] @ kept)[:, 0].astype(FLOAT32)
    distinct, replacements = _distinct(family), {}
    bounds = pairwise(accumulate((layer.matrices.shape[2] for layer in distinct), initial=0))
    for first, (start, stop) in zip(distinct, bounds, strict=True):
        own = np.s_[..., start:stop]
        operands, error = _arranged(first, rounded.channels(start, stop)), _error(kept[own], weights[own])
        for layer in (layer for layer in family if layer.constant.op == first.constant.op):
            build = _product(layer, operands, scheme.storage, None if shifts is None else layer.as_bias(shifts[own]))
            replacements[layer] = Replacement(scheme.format.name, error, build, scheme.storage.restored)
    return replacements


def _rounded(weights: Array, scheme: Scheme, moments: Moments | None, factors: Array) -> Rounded:
    if moments is None or not moments.are_finite:
        return round_to_nearest(weights, scheme.format, scheme.group)
    nearest = round_to_nearest(weights, scheme.format, scheme.group, moments.powers(scheme.is_static) / factors**2)
    if (pairs := moments.products(scheme.is_static)) is None:
        return nearest
    pairs /= factors[:, np.newaxis]
    pairs /= factors[..., np.newaxis]
    return compensated(weights, nearest, pairs, moments.count)


def _arranged(layer: Layer, rounded: Rounded) -> list[Array]:
    """The operands of `dequantizelinear`, in the order of the layer's own weights."""
    if layer.is_convolution:
        levels, scales = rounded.operands
        parts = [levels.swapaxes(2, 3).reshape(layer.dims), scales.reshape(-1, *[1] * (len(layer.dims) - 1))]
    else:
        groups = rounded.steps.shape[1:2] if rounded.steps.shape[1] > 1 else ()
        parts = [part.reshape(*layer.dims[:-2], *groups, *part.shape[2:]) for part in rounded.operands]
    return [np.ascontiguousarray(part) for part in parts]


def _product(layer: Layer, operands: Sequence[Array], storage: Storage, shift: Array | None) -> Transform:
    def product(x: Instruction, operands: Sequence[Array], dims: tuple[int, ...]) -> Instruction:
        levels, scales, *zeros = map(literal, operands)
        weights = DequantizeLinear()(levels, _as(FLOAT32, scales), *zeros)
        return layer.core.reading(storage.stored(x), weights if weights.dims == dims else Reshape(dims)(weights))

    def build(x: Instruction) -> Instruction:
        x, bias, (*stack, depth, channels) = _as(FLOAT32, x), _bias(layer, shift), layer.dims
        if layer.is_convolution or layer.recurs or not stack or [*x.dims[-3:-2]] != stack:
            return _as(layer.core.dtype, _plus_exact(_plus(product(x, operands, layer.dims), bias), x, layer, storage))
        parts, axis = [], x.shape.rank - 3
        rows = None if bias is None else np.broadcast_to(bias.reshape(-1, *bias.shape[-1:]), (*stack, channels))
        for at in range(stack[0]):  # a target has integer kernels for one matrix at a time
            y = product(Slice((axis,), (at,), (at + 1,))(x), [each[at] for each in operands], (depth, channels))
            parts.append(_plus(y, None if rows is None else rows[at].copy()))
        return _as(layer.core.dtype, _plus_exact(Concat(axis)(*parts), x, layer, storage))

    return build


def _plus_exact(y: Instruction, x: Instruction, layer: Layer, storage: Storage) -> Instruction:
    """It is pointwise, so it joins the product's epilogue."""
    for place in storage.exact:
        column = Slice((x.shape.rank - 1,), (place,), (place + 1,))(x)
        y = Add()(y, Mul()(column, literal(layer.matrices[0, place].copy())))
    return y


def int8_table(layer: Layer) -> Replacement:
    """Rows are dequantized after they are looked up."""
    rounded = round_to_nearest(layer.matrices, Format.int8())
    tables = [np.ascontiguousarray(part[0, 0].T) for part in rounded.operands]

    def build(indices: Instruction) -> Instruction:
        steps, scales = (layer.core.reading(literal(table), indices) for table in tables)
        return _as(layer.core.dtype, DequantizeLinear()(steps, scales))

    return Replacement("int8", _error(rounded.values, layer.matrices), build)


def half_weights(layer: Layer) -> Replacement:
    """Only the weights are float16, so no input can overflow."""
    weights, error = _narrowed(layer, FLOAT16)

    def build(x: Instruction) -> Instruction:
        if layer.is_table:
            return _as(layer.core.dtype, layer.core.reading(literal(weights), x))
        y = layer.core.reading(_as(FLOAT32, x), Convert(FLOAT32)(literal(weights)))
        return _as(layer.core.dtype, _plus(y, _bias(layer)))

    return Replacement("fp16", error, build)


def narrow_floats(layer: Layer, mode: str, dtype: DType) -> Replacement:
    """What `lower_precision` makes of the layer."""

    def build(x: Instruction) -> Instruction:
        return _plus(_as(FLOAT32, layer.core.reading(_as(dtype, x), _as(dtype, layer.constant.op()))), _bias(layer))

    return Replacement(mode, _narrowed(layer, dtype)[1], build)


@np.errstate(over="ignore", invalid="ignore")
def _narrowed(layer: Layer, dtype: DType) -> tuple[Array, float]:
    weights = layer.weights.astype(dtype)
    return weights, _error(weights.astype(FLOAT32), layer.weights)


def _bias(layer: Layer, shift: Array | None = None) -> Array | None:
    terms = [] if shift is None else [shift]
    if layer.bias:
        terms += [each.op.evaluate().astype(FLOAT32) for each in layer.bias.inputs if each is not layer.core]
    return np.asarray(sum(terms)) if terms else None


def _plus(y: Instruction, bias: Array | None) -> Instruction:
    return y if bias is None else Add()(y, literal(bias))


def _as(dtype: DType, x: Instruction) -> Instruction:
    return x if x.dtype == dtype else Convert(dtype)(x)


def _error(actual: Array, expected: Array) -> float:
    peak = max(expected.max(), -expected.min()) or 1  # keeps the squares in range
    return float(np.linalg.norm((actual - expected) / peak) / (np.linalg.norm(expected / peak) or 1))

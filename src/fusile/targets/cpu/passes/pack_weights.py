"""Putting matrix products and convolutions into the forms that have kernels."""

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import product, static, typical
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType, working_type
from fusile.ir.evaluate import evaluate_constant
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.matmul import Anchor, MatMul
from fusile.ops.pointwise import Convert, Layout, Mul, Pointwise
from fusile.ops.views import Broadcast, Reshape, Transpose, View, inverse_order
from fusile.ops.window import Convolution, channels_last
from fusile.passes.fuse.choose_layouts import with_channels_last
from fusile.passes.quantize.lower_precision import can_narrow
from fusile.passes.rewriting import rewrite, rule, scalar_value
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.microkernels.crossed import CrossedSums
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.ops.crossed import CrossedConvolution, CrossedMatMul, balanced
from fusile.targets.cpu.ops.float8 import RoundToFloat8
from fusile.targets.cpu.ops.packed import (
    DirectMatMul,
    Pack,
    PackedConvolution,
    PackedMatMul,
    is_depthwise,
    narrow_filters,
)
from fusile.targets.cpu.ops.winograd import FILTER_TRANSFORMS, WinogradConvolution, transform_weights
from fusile.targets.cpu.planning.plans import Planner, likeliest, plans_for

_DIRECT_ROWS = 256  # with more, packing once beats packing for each block of rows
_LEAST_SCALE = 2.0**-64  # that keeps an eight-bit float far from the subnormal numbers
_NARROWED_FROM = 1 << 14  # elements; smaller weights stay in cache anyway


def _shares_vectors(at: Instruction, isa: Isa) -> bool:
    """Whether vectors can be filled with two groups or more, of which a tile would take only one."""
    each = narrow_filters(at)
    return each > 0 and gcd(static(at.dims[1]), isa.lanes(at.dtype)) >= 2 * each


@rule(Anchor)
def _widen(at: Instruction) -> Instruction | None:
    wide = working_type(at.dtype)
    return None if wide == at.dtype else Convert(at.dtype)(at.op(*(Convert(wide)(x) for x in at.inputs)))


def widen_sums(module: Module) -> None:
    """Products and pools of 16-bit floats work in float32."""
    rewrite(module, [_widen])


class _CrossedWeights(NamedTuple):
    operands: list[Instruction]
    has_zeros: bool

    @staticmethod
    def of(matrix: Instruction, isa: Isa, rounded: DType | None) -> "_CrossedWeights | None":
        if (data := _known(matrix)) is None or not (parts := balanced(data)):
            return None
        [micro], stored = CrossedSums.tiles(isa, FLOAT32), stored_weights(parts.matrix, isa, rounded)
        arrays = Pack(micro.columns).evaluate(stored), *parts._replace(matrix=stored).factors(micro)
        return _CrossedWeights([Literal(each)() for each in arrays], parts.has_zeros)


def pack_weights(
    module: Module, isa: Isa, threads: int = 1, choose: Planner = likeliest, narrow: DType | None = None
) -> None:
    """Constant operands are packed now. Others are packed by a kernel, or by the product itself as it goes.

    With `narrow`, packed weights are rounded to that type, and both operands where a microkernel multiplies it.
    """
    packed: dict[tuple[Instruction, Pack, DType | None], Instruction] = {}
    crossed: dict[tuple[Instruction, DType | None], _CrossedWeights | None] = {}

    def panels(matrix: Instruction, micro: Microkernel, rounded: DType | None) -> Instruction:
        op = Pack(micro.columns, pairs=micro.per_word == 2, lines=micro.lines)
        if not ((result := packed.pop((matrix, op, rounded), None)) and result.module):
            result = op(matrix)
            if (data := _known(matrix)) is not None:
                result = Literal(op.evaluate(data if op.pairs else stored_weights(data, isa, rounded)))()
        if len(matrix.readers) > 1:  # after its last reader, the original may be freed
            packed[matrix, op, rounded] = result
        return result

    def crossed_weights(matrix: Instruction, rounded: DType | None) -> _CrossedWeights | None:
        if not ((result := crossed.pop((matrix, rounded), None)) and result.operands[0].module):
            result = _CrossedWeights.of(matrix, isa, rounded)
        if len(matrix.readers) > 1:
            crossed[matrix, rounded] = result
        return result

    @rule(MatMul, Convolution)
    def pack(at: Instruction) -> Instruction | None:
        if at.dtype not in NATIVE_TYPES:
            return None
        if is_depthwise(at) or _shares_vectors(at, isa):
            return _with_channel_vectors(at)
        rounded = narrow if narrow is not None and can_narrow(at, narrow) else None
        exact = at.dtype == FLOAT32 and all(map(holds_bfloat16, at.inputs))
        balance = cache(lambda: crossed_weights(_matrix_of(at), rounded))
        plan, (x, weights) = choose(at, plans_for(at, isa, threads, BFLOAT16 if exact else rounded, balance)), at.inputs
        micro = plan.microkernel
        parts = balance() if isinstance(micro, CrossedSums) else None
        if isinstance(op := at.op, MatMul):
            if parts:
                crossed_op = CrossedMatMul(columns=weights.dims[-1], has_zeros=parts.has_zeros, **plan.attributes)
                return crossed_op(x, *parts.operands)
            x = _converted(x, micro.dtype)
            if _known(weights) is None and typical(at.dims[-2]) <= _DIRECT_ROWS:
                scale, weights = _without_scale(weights)
                return DirectMatMul(repeat=op.repeat, scale=scale, **plan.attributes)(x, weights)
            product_op = PackedMatMul(repeat=op.repeat, columns=weights.dims[-1], **plan.attributes)
            return product_op(x, panels(weights, micro, rounded))
        assert isinstance(op, Convolution)
        filters, _, *window = weights.dims
        shared = {
            "strides": op.strides,
            "dilations": op.dilations,
            "channels_last": op.channels_last,
            **plan.attributes,
        }
        shared |= {"groups": op.groups, "window": tuple(window), "filters": filters}
        if plan.winograd:
            tiled = WinogradConvolution(pads=op.pads, **shared)
            transform = FILTER_TRANSFORMS[max(plan.winograd)]
            data = transform_weights(
                weights.op.evaluate(), tiled.axes, transform, op.groups, plan.panels, micro.columns
            )
            return tiled(x, Literal(data)())
        pixels = _converted(padded_pixels(x, op, Literal(np.zeros((), x.dtype))()), micro.dtype)
        if parts:
            return CrossedConvolution(has_zeros=parts.has_zeros, **shared)(pixels, *parts.operands)
        return PackedConvolution(**shared)(pixels, panels(_matrix_of(at), micro, rounded))

    rewrite(module, [pack])


def _matrix_of(at: Instruction) -> Instruction:
    """The right operand; a convolution's as [groups, window and channels, filters]."""
    weights = at.inputs[1]
    if not isinstance(at.op, Convolution):
        return weights
    (filters, *window), groups = weights.dims, at.op.groups
    by_window = Transpose((0, *range(2, weights.shape.rank), 1))(weights)
    return Transpose((0, 2, 1))(Reshape((groups, filters // groups, product(window)))(by_window))


def _converted(x: Instruction, dtype: DType) -> Instruction:
    return x if x.dtype == dtype else Convert(dtype)(x)


def holds_bfloat16(x: Instruction) -> bool:
    """As the operands of a model in that type do, and eight-bit floats whose scale is a power of two."""
    while isinstance(x.op, View | Layout):
        [x] = x.inputs
    if isinstance(x.op, Literal):
        return _is_exact(x.op.data, BFLOAT16)
    if isinstance(x.op, Mul) and (scale := scalar_value(x.inputs[1])) is not None:
        return bool(np.frexp(scale)[0] == 0.5 and scale > _LEAST_SCALE) and holds_bfloat16(x.inputs[0])
    return isinstance(x.op, RoundToFloat8) or (isinstance(x.op, Convert) and x.inputs[0].dtype == BFLOAT16)


def _without_scale(b: Instruction) -> tuple[float, Instruction]:
    """Takes a constant factor off `b`, if it would otherwise cost a pass over memory of its own."""
    if isinstance(b.op, Transpose | Reshape) and len(b.readers) == 1:
        scale, x = _without_scale(b.inputs[0])
        return scale, b if x is b.inputs[0] else b.reading(x)
    if isinstance(b.op, Mul) and len(b.readers) == 1 and b.dtype == FLOAT32:
        for x, factor in (b.inputs, b.inputs[::-1]):
            fuses = isinstance(x.op, Pointwise | Anchor) and len(x.readers) == 1
            if (
                (value := scalar_value(factor)) is not None
                and np.isfinite(value)
                and value
                and x.dims == b.dims
                and not fuses
            ):
                return value.item(), x
    return 1.0, b


def _known(at: Instruction) -> Array | None:
    """Only a few views stand between folded weights and their use."""
    source = at
    while isinstance(source.op, Transpose | Reshape):
        [source] = source.inputs
    data: Array | None = evaluate_constant(at) if isinstance(source.op, Literal) else None
    return data


def stored_weights(weights: Array, isa: Isa, rounded: DType | None = None, least: int = _NARROWED_FROM) -> Array:
    """Weights that are 16-bit values, or are `rounded` to some, are stored as such: half the memory traffic."""
    if weights.dtype != FLOAT32:
        return weights
    widened_quickly = [BFLOAT16, FLOAT16] if isa.has("f16c") or not isa.is_x86 else [BFLOAT16]
    kinds = widened_quickly if weights.size >= least else []
    if rounded is not None:
        return weights.astype(rounded).astype(rounded if rounded in kinds else FLOAT32, copy=False)
    return next((weights.astype(narrow) for narrow in kinds if _is_exact(weights, narrow)), weights)


def _is_exact(weights: Array, narrow: DType) -> bool:
    with np.errstate(all="ignore"):
        return all(np.array_equal(part.astype(narrow).astype(FLOAT32), part) for part in (weights.flat[:64], weights))


def padded_pixels(x: Instruction, op: Convolution, zero: Instruction) -> Instruction:
    """[batch, *spatial, channels]. It pads by concatenation, so that the producer can write into the padded buffer."""
    rank = len(op.strides)
    for axis in reversed(range(2, 2 + rank)):
        before, after = (
            [Broadcast((*x.dims[:axis], pad, *x.dims[axis + 1 :]))(zero)] * (pad != 0)
            for pad in op.pads[axis - 2 :: rank]
        )
        x = Concat(axis)(*before, x, *after) if before or after else x
    return Transpose(channels_last(x.shape.rank))(with_channels_last(x))


def _with_channel_vectors(at: Instruction) -> Instruction | None:
    x, weights, *others = at.inputs
    if weights.shape.strides[0] == 1:
        return None
    order = (*range(1, weights.shape.rank), 0)
    if (data := _known(weights)) is None:
        return at.op(x, Layout(order)(weights), *others)
    return at.op(x, Transpose(inverse_order(order))(Literal(data.transpose(order))()), *others)

"""Putting the quantized products into the forms that have kernels."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import static
from fusile.ir.dtypes import INT8, INT16, INT32, UINT8, Array
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Add, Convert, Mul, Sub
from fusile.ops.quantized_products import DequantizingMatMul, IntegerConvolution, IntegerMatMul
from fusile.ops.views import Broadcast, Reshape
from fusile.passes.fuse.choose_layouts import with_channels_last
from fusile.passes.rewriting import rewrite, rule
from fusile.passes.simplify.canonicalize import simplify
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.crossed import CrossedSums
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.crossed import CrossedDequantizingMatMul, balanced
from fusile.targets.cpu.ops.integer_panels import IntegerPanels
from fusile.targets.cpu.ops.integer_winograd import IntegerWinograd, transform_weights
from fusile.targets.cpu.ops.packed import Pack, extended, is_depthwise
from fusile.targets.cpu.ops.packed_quantized import (
    LARGEST_NIBBLE,
    NIBBLES,
    PackedDequantizingMatMul,
    PackedIntegerConvolution,
    PackedIntegerMatMul,
    as_nibbles,
)
from fusile.targets.cpu.ops.winograd import tiled_axes
from fusile.targets.cpu.passes.pack_integer_blocks import pack_block_matmul
from fusile.targets.cpu.passes.pack_weights import padded_pixels
from fusile.targets.cpu.planning.plans import Plan, Planner, likeliest, plans_for


def pack_quantized(module: Module, isa: Isa, threads: int = 1, choose: Planner = likeliest) -> None:
    """Their weights are literals, since `fold_quantization` takes no others."""

    @rule(IntegerMatMul, IntegerConvolution, DequantizingMatMul)
    def pack(at: Instruction) -> Instruction | None:
        if is_depthwise(at):
            return None
        if isinstance(at.op, DequantizingMatMul):
            return (pack_block_matmul if at.op.block else _dequantizing_matmul)(at, isa, threads, choose)
        plan = choose(at, plans_for(at, isa, threads))
        if isinstance(at.op, IntegerConvolution):
            return _winograd(at, at.op, plan) if plan.winograd else _integer_convolution(at, at.op, plan)
        return _integer_matmul(at, plan)

    if rewrite(module, [pack]):
        simplify(module)


def _in_whole_words(x: Instruction, axis: int) -> Instruction:
    """The bytes that are added meet weights of zero."""
    if not (spare := -static(x.dims[axis]) % WORD):
        return x
    return Concat(axis)(x, Broadcast(x.shape.resized(axis, spare).dims)(Literal(np.zeros((), UINT8))()))


def _integer_matmul(at: Instruction, plan: Plan) -> Instruction:
    a, weights = _in_whole_words(at.inputs[0], -1), extended(at.inputs[1].op.evaluate(), 0, WORD)
    micro, run = plan.microkernel, len(weights) // WORD
    panels = IntegerPanels.of(weights[np.newaxis], run, micro.columns, micro.saturates, micro.lines)
    op = PackedIntegerMatMul(
        columns=weights.shape[1], chain=panels.chain, run=run, centre=micro.centre, **plan.attributes
    )
    sums = op(a, Literal(panels.lines)(), Literal(panels.places)())
    return Add()(sums, Literal(micro.centre * weights.sum(0, INT32))()) if micro.centre else sums


def _integer_convolution(at: Instruction, op: IntegerConvolution, plan: Plan) -> Instruction:
    x, literal, zero = at.inputs
    (batch, _, *spatial), (filters, channels, *window) = x.dims, (weights := literal.op.evaluate()).shape
    if channels % WORD:
        x = _in_whole_words(Reshape((batch, op.groups, channels, *spatial))(x), 2)
        x = with_channels_last(Reshape((batch, op.groups * x.dims[2], *spatial))(x))
    by_window = extended(np.moveaxis(weights, 1, -1), -1, WORD)
    matrices = by_window.reshape(op.groups, filters // op.groups, -1).swapaxes(1, 2)
    run = by_window.shape[-1] // WORD * (window[-1] if op.groups == op.dilations[-1] == 1 else 1)
    micro = plan.microkernel
    panels = IntegerPanels.of(matrices, run, micro.columns, micro.saturates, micro.lines)
    packed = PackedIntegerConvolution(
        strides=op.strides,
        dilations=op.dilations,
        channels_last=op.channels_last,
        groups=op.groups,
        window=tuple(window),
        filters=filters,
        chain=panels.chain,
        run=run,
        centre=micro.centre,
        **plan.attributes,
    )
    pixels = padded_pixels(x, op, zero)
    return _less_zero(packed(pixels, Literal(panels.lines)(), Literal(panels.places)()), weights, zero, micro.centre)


def _winograd(at: Instruction, op: IntegerConvolution, plan: Plan) -> Instruction:
    x, literal, zero = at.inputs
    weights = literal.op.evaluate()
    window = weights.shape[2:]
    packed = IntegerWinograd(
        dilations=op.dilations,
        pads=op.pads,
        channels_last=op.channels_last,
        window=window,
        groups=1,
        filters=len(weights),
        **plan.attributes,
    )
    transformed = transform_weights(
        weights, tiled_axes(op, window, plan.winograd), plan.panels, plan.microkernel.columns
    )
    return _less_zero(packed(x, Literal(transformed)(), zero), weights, zero, 0)


def _less_zero(sums: Instruction, weights: Array, zero: Instruction, centre: int) -> Instruction:
    """From a convolution of the bytes less `centre` to that of the bytes less `zero`."""
    totals = Literal(weights.sum(tuple(range(1, weights.ndim)), INT32, keepdims=True)[:, 0])()
    return Sub()(sums, Mul()(Sub()(Convert(INT32)(zero), Literal(np.array(centre, INT32))()), totals))


def _dequantizing_matmul(at: Instruction, isa: Isa, threads: int, choose: Planner) -> Instruction:
    op = at.op
    assert isinstance(op, DequantizingMatMul)
    levels, scales, zeros = (x.op.evaluate() for x in at.inputs[1:])
    balance = cache(lambda: balanced(op.weights(levels, scales, zeros), op.group))
    plan = choose(at, plans_for(at, isa, threads, balance=balance))
    kind: Callable[..., PackedDequantizingMatMul] = PackedDequantizingMatMul
    micro, factors = plan.microkernel, list[Array]()
    if isinstance(micro, CrossedSums) and (parts := balance()):
        kind = partial(CrossedDequantizingMatMul, has_zeros=parts.has_zeros)
        scales, factors = parts.scales(scales, op.group), [*parts.factors(micro)]
    per_line, arrays = stored_levels(levels, scales, zeros, op.group)
    packed = kind(columns=levels.shape[1], group=op.group, per_line=per_line, **plan.attributes)
    return packed(at.inputs[0], *(Literal(each)() for each in (*map(Pack(micro.columns).evaluate, arrays), *factors)))


def stored_levels(levels: Array, scales: Array, zeros: Array, group: int) -> tuple[int, list[Array]]:
    """The rows that a line holds, and the operands of `PackedDequantizingMatMul` but for their panels."""
    low, high = int(levels.min()), int(levels.max())
    centre_fits = max(high - int(zeros.min()), int(zeros.max()) - low) <= np.iinfo(INT8).max
    per_line = (
        NIBBLES
        if high - low <= LARGEST_NIBBLE and centre_fits and group % NIBBLES == levels.shape[-2] % NIBBLES == 0
        else 1
    )
    if per_line == NIBBLES:
        stored, zeros = as_nibbles((levels - levels.dtype.type(low)).astype(UINT8)), zeros - low
    else:
        shift = 128 if high > np.iinfo(INT8).max else 0
        stored, zeros = (levels - levels.dtype.type(shift)).astype(INT8), zeros - shift
    arrays = [stored, scales]
    if zeros.any():
        arrays.append(zeros.astype(INT8 if np.array_equal(zeros.astype(INT8), zeros) else INT16))
    return per_line, arrays

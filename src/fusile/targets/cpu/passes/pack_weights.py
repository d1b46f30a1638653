"""Putting matrix products and convolutions into the forms that have kernels."""

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dims import product, static, typical
from fusile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, working_type
from fusile.ir.evaluate import evaluate_constant
from fusile.ir.module import Instruction, Module
from fusile.ops.indexing import Concat
from fusile.ops.matmul import Anchor, MatMul
from fusile.ops.memory import unwrapped
from fusile.ops.pointwise import Convert, Layout, Mul, Pointwise
from fusile.ops.views import Broadcast, Reshape, Transpose, inverse_order
from fusile.ops.window import Convolution
from fusile.passes.fuse.choose_layouts import with_channels_last
from fusile.passes.rewriting import rewrite, rule, scalar_value
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.microkernels.tile import tile_for
from fusile.targets.cpu.ops.packed import DirectMatMul, Pack, PackedConvolution, PackedMatMul
from fusile.targets.cpu.ops.winograd import FILTER_TRANSFORMS, WinogradConvolution, transform_weights
from fusile.targets.cpu.planning.plans import Planner, likeliest, plans_for

_DIRECT_ROWS = 256  # with more, packing once beats packing for each block of rows
_NARROWED_FROM = 1 << 14  # elements; smaller weights stay in cache anyway


def is_depthwise(at: Instruction) -> bool:
    op = unwrapped(at.op)
    return isinstance(op, Convolution) and op.is_depthwise(at.inputs[1].shape)


@rule(Anchor)
def _widen(at: Instruction) -> Instruction | None:
    wide = working_type(at.dtype)
    return None if wide == at.dtype else Convert(at.dtype)(at.op(*(Convert(wide)(x) for x in at.inputs)))


def widen_sums(module: Module) -> None:
    """Products and pools of 16-bit floats work in float32."""
    rewrite(module, [_widen])


def pack_weights(module: Module, isa: Isa, threads: int = 1, choose: Planner = likeliest) -> None:
    """Constant operands are packed now. Others are packed by a kernel, or by the product itself as it goes."""
    packed: dict[Instruction, Instruction] = {}

    def panels(matrix: Instruction) -> Instruction:
        if not ((result := packed.pop(matrix, None)) and result.module):
            result = Pack(tile_for(isa, matrix.dtype).columns)(matrix)
            if (data := _known(matrix)) is not None:
                result = Literal(result.op.evaluate(_narrowest(data)))()
        if len(matrix.readers) > 1:  # after its last reader, the original may be freed
            packed[matrix] = result
        return result

    @rule(MatMul, Convolution)
    def pack(at: Instruction) -> Instruction | None:
        if at.dtype not in NATIVE_TYPES:
            return None
        if is_depthwise(at):
            return _with_channel_vectors(at)
        plan, (x, weights) = choose(at, plans_for(at, isa, threads)), at.inputs
        blocks = plan.blocks
        if isinstance(op := at.op, MatMul):
            if _known(weights) is None and typical(at.dims[-2]) <= _DIRECT_ROWS:
                scale, weights = _without_scale(weights)
                return DirectMatMul(repeat=op.repeat, scale=scale, **blocks)(x, weights)
            return PackedMatMul(repeat=op.repeat, columns=weights.dims[-1], **blocks)(x, panels(weights))
        assert isinstance(op, Convolution)
        filters, channels, *window = weights.dims
        if plan.winograd:
            transformed = transform_weights(
                weights.op.evaluate(), FILTER_TRANSFORMS[plan.winograd], plan.panels, tile_for(isa, at.dtype).columns
            )
            return WinogradConvolution(
                pads=op.pads,
                channels_last=op.channels_last,
                size=plan.winograd,
                filters=static(filters),
                block_tiles=plan.rows,
                least_tasks=plan.tasks,
            )(x, Literal(transformed)())
        by_window = Transpose((0, *range(2, weights.shape.rank), 1))(weights)
        by_group = Reshape((op.groups, filters // op.groups, product(window) * channels))(by_window)
        return PackedConvolution(
            strides=op.strides,
            dilations=op.dilations,
            channels_last=op.channels_last,
            groups=op.groups,
            window=tuple(window),
            filters=filters,
            **blocks,
        )(with_channels_last(padded(x, op, Literal(np.zeros((), x.dtype))())), panels(Transpose((0, 2, 1))(by_group)))

    rewrite(module, [pack])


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


def _narrowest(weights: Array) -> Array:
    """Weights that are exactly 16-bit values are stored as such: half the memory traffic, at no loss."""
    if weights.dtype == FLOAT32 and weights.size >= _NARROWED_FROM:
        for narrow in (BFLOAT16, FLOAT16):
            with np.errstate(all="ignore"):
                if all(
                    np.array_equal(part.astype(narrow).astype(FLOAT32), part) for part in (weights.flat[:64], weights)
                ):
                    return weights.astype(narrow)
    return weights


def padded(x: Instruction, op: Convolution, zero: Instruction) -> Instruction:
    """By concatenation, so that the producer can write straight into the padded buffer."""
    rank = len(op.strides)
    for axis in reversed(range(2, 2 + rank)):
        before, after = (
            [Broadcast((*x.dims[:axis], pad, *x.dims[axis + 1 :]))(zero)] * (pad != 0)
            for pad in op.pads[axis - 2 :: rank]
        )
        x = Concat(axis)(*before, x, *after) if before or after else x
    return x


def _with_channel_vectors(at: Instruction) -> Instruction | None:
    x, weights, *others = at.inputs
    if weights.shape.strides[0] == 1:
        return None
    order = (*range(1, weights.shape.rank), 0)
    if (data := _known(weights)) is None:
        return at.op(x, Layout(order)(weights), *others)
    return at.op(x, Transpose(inverse_order(order))(Literal(data.transpose(order))()), *others)

"""One kernel of a depthwise convolution and its neighbours, where the images between them crowd the caches."""

from math import prod

from fusile.ir.dims import maximum, minimum, typical
from fusile.ir.module import Instruction, Module
from fusile.ops.views import Transpose
from fusile.ops.window import Convolution, channels_last
from fusile.passes.fuse.grouping import enclosed
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.ops.packed import PackedConvolution, is_depthwise
from fusile.targets.cpu.ops.packed_quantized import BlockedIntegers
from fusile.targets.cpu.ops.staged import Banded
from fusile.targets.cpu.ops.stages import anchor_of, anchor_operands

_LEAST_BYTES = 512 << 10  # of an image for each thread, unless the second-level cache is smaller
_WEIGHTS_SHARE = 0.25  # of one such cache, since each line reads them again
_LEAST_WIDTH = 24  # pixels; a shorter line leaves too much of a product to its last tile
_LINES_PER_HALO = 12  # the fewest in a band, for each that its neighbour computes too
_BANDS_PER_THREAD = 4


def fuse_depthwise(module: Module, isa: Isa, threads: int) -> None:
    def is_large(images: Instruction) -> bool:
        size = prod(map(typical, images.dims[1:])) * images.dtype.itemsize
        return size >= threads * min(_LEAST_BYTES, isa.second_cache) and typical(images.dims[3]) >= _LEAST_WIDTH

    def plain(at: Instruction) -> PackedConvolution | None:
        op, operands = anchor_of(at).op, anchor_operands(at)
        if (
            not isinstance(op, PackedConvolution)
            or isinstance(op, BlockedIntegers)
            or op.on_matrix_unit
            or not operands
        ):
            return None
        return op if typical(operands[1].shape.bytes) <= _WEIGHTS_SHARE * isa.second_cache else None

    def projection_after(middle: Instruction) -> list[Instruction]:
        view, *others = middle.readers
        if others or view.op != Transpose(channels_last(4)) or len(view.readers) != 1:
            return []
        [last] = view.readers
        pointwise = (op := plain(last)) and {*op.window, *op.strides} == {1} and anchor_operands(last)[0] is view
        return [view, last] if pointwise else []

    def band(middle: Instruction) -> None:
        if (halo := _halo(middle)) is None:
            return
        first, _ = anchor_operands(middle)
        lines = _LINES_PER_HALO * halo * threads if threads > 1 else 0
        joins = plain(first) and len(first.readers) == 1 and is_large(first) and lines <= typical(first.dims[2])
        after = projection_after(middle) if joins or is_large(middle) else []
        if joins or after:
            shares = maximum(first.dims[2] // lines, 1) if joins and lines else _BANDS_PER_THREAD
            bands = minimum(minimum(shares, _BANDS_PER_THREAD) * threads if threads > 1 else 1, middle.dims[2])
            *_, last = stages = [*([first] if joins else []), middle, *after]
            module.substitute(last, enclosed(stages, lambda body: Banded(body, last.shape.order, bands)))

    module.seal()
    for at in list(module):
        band(at)


def _halo(at: Instruction) -> int | None:
    """If this is a depthwise convolution of images: the lines that two neighbouring results both read."""
    anchor = anchor_of(at)
    if type(op := anchor.op) is not Convolution or at.shape.rank != 4 or not is_depthwise(anchor):
        return None
    if not anchor_operands(at) or not isinstance(taps := anchor.inputs[1].dims[2], int):
        return None
    return max((taps - 1) * op.dilations[0] + 1 - op.strides[0], 0)

"""The kernel of a depthwise convolution and its neighbours: a task takes a band of an image through all of them.

Only the lines under the depthwise window exist at any time, in a ring.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fusile.ir.dims import Size, static
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.ops.fused import Fused
from fusile.ops.window import Convolution, channels_last
from fusile.targets.cpu.codegen.kernel import TASK_ELEMENTS, Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Index, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import Split
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.fused import anchored
from fusile.targets.cpu.kernels.registry import kernel, writer_for
from fusile.targets.cpu.kernels.windows import narrow_slider
from fusile.targets.cpu.ops.packed import PackedConvolution
from fusile.targets.cpu.ops.staged import Banded
from fusile.targets.cpu.ops.stages import anchor_of


@dataclass(frozen=True, eq=False)
class _Ring(Tensor):
    """Images of [batch, channels, lines, width], of which only the last few `lines` that were written are kept.

    It is indexed as it is: a view of it would lose track of the lines.
    """

    lines: int = 1

    @staticmethod
    def of(k: Kernel, images: Shape, lines: int) -> "_Ring":
        _, channels, _, width = images.dims
        memory = k.scratch(images.dtype, lines, width, channels)
        strides = (0, 1, width * channels * (lines > 1), channels)
        return _Ring(k, memory.pointer, Shape(images.dtype, images.dims, strides), lines=lines)

    def _locate(self, index: Sequence[Index]) -> tuple[Pointer, int, Size]:
        image, channel, line, column = index
        assert isinstance(line, Value)
        return super()._locate([image, channel, line % self.lines, column])

    def plain(self) -> Tensor:
        return Tensor(self.kernel, self.pointer, self.shape)


@kernel(Banded)
def banded(k: Kernel, op: Banded, result: Tensor, *operands: Tensor) -> None:
    tensors = dict(zip(op.body.parameters.values(), operands, strict=True))
    stages = [at for at in op.stages if not at.viewed]
    [middle] = (at for at in stages if isinstance(anchor_of(at).op, Convolution))
    before, after = stages[: stages.index(middle)], stages[stages.index(middle) + 1 :]
    window, [_, weights] = anchor_of(middle).op, anchor_of(middle).inputs
    assert isinstance(window, Convolution)
    span = (static(weights.dims[2]) - 1) * window.dilations[0] + 1

    def parts(stage: Instruction, target: Tensor) -> tuple[Epilogue, list[Tensor]]:
        given = [tensors[x] for x in stage.inputs]
        fused = stage.op if isinstance(stage.op, Fused) else Fused.of(stage.op, (x.shape for x in given))
        return anchored(fused, target, given)

    for first in before:
        tensors[first] = ring = _Ring.of(k, first.shape, span)
    mixed = _Ring.of(k, middle.shape, 1).plain() if after else result
    tensors |= {view: mixed.permuted(channels_last(4)) for view in middle.readers}
    epilogue, (x, filters) = parts(middle, mixed)
    slider, bands = narrow_slider(k, window, x, filters), Split(result.dims[2], op.bands)
    with k.parallel([result.dims[0], bands.blocks], TASK_ELEMENTS) as (image, band):
        top, bottom = bands.bounds(band)
        made = k.var(0)
        with k.loop(bottom, start=top) as line:
            for first in before:
                start = line * window.strides[0] - window.pads[0]
                with k.loop((start + span).at_most(x.dims[2]), start=made.value.at_least(start)) as needed:
                    _write_line(k, *parts(first, ring.plain()), image, needed, needed % span)
                    made.value = needed + 1
            with k.loop(slider.blocks) as block:
                slider.write_block(epilogue, image, [line], block)
            for last in after:
                _write_line(k, *parts(last, result), image, line, line)


def _write_line(k: Kernel, whole: Epilogue, operands: list[Tensor], image: Value, line: Value, place: Value) -> None:
    """One line of a plain convolution, which goes to this `place` in the result."""
    op, (x, *weights), (result, *sides) = whole.anchor.op, operands, whole.tensors
    assert isinstance(op, PackedConvolution)
    read = x.part(0, image, 1).part(1, line * op.strides[0], (op.window[0] - 1) * op.dilations[0] + 1)
    places = [(result, place), *((side, line) for side in sides)]
    writer_for(op)(k, op, whole.over([y.part(0, image, 1).part(2, at, 1) for y, at in places]), read, *weights)

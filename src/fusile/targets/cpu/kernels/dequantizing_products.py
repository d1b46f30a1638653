"""Floats times weights that stay narrow in memory."""

from collections.abc import Sequence
from functools import cache

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, INT32, DType
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.memory import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.tile import NARROW_STREAMS, UNROLL, tile_for
from fusile.targets.cpu.quantized_ops import PackedDequantizingMatMul


@kernel(PackedDequantizingMatMul)
def dequantizing_matmul(k: Kernel, op: PackedDequantizingMatMul, result: Epilogue, a: Tensor, *panels: Tensor) -> None:
    _DequantizingProduct(k, op, result, a, panels).write()


def _centred(stored: Value, per_byte: int, zero: Value | None) -> list[Value]:
    """The levels in a line of bytes, less their zero points, as floats."""
    wide = stored.convert(INT32)
    levels = [wide & 0xF, wide >> 4] if per_byte == 2 else [wide]
    return [(level if zero is None else level - zero).convert(FLOAT32) for level in levels]


class _DequantizingProduct(BlockedProduct):
    """Several rows share a piece that is dequantized in the first-level cache. One row reads the levels itself."""

    def __init__(
        self, k: Kernel, op: PackedDequantizingMatMul, result: Epilogue, a: Tensor, panels: Sequence[Tensor]
    ) -> None:
        super().__init__(k, op, result, a, panels[0], 0)
        self.group, self.per_byte, self.panels = op.group, op.per_byte, panels

    def _piece(self, task: Task, panel: Value, start: Value, length: Value) -> tuple[Pointer, Pointer | None]:
        k, (levels, scales, *zeros) = self.k, (each.at(panel) for each in self.panels)
        piece, columns = k.scratch(FLOAT32, self.pieces.longest * UNROLL, self.tile.columns), self.tile.columns
        line, stop = Lanes(k.index(0), columns), start + length
        with k.loop((stop + (self.group - 1)) // self.group, start=start // self.group) as group:
            scale, zero = scales[group, line], zeros[0][group, line].convert(INT32) if zeros else None
            first, last = (group * self.group).at_least(start), ((group + 1) * self.group).at_most(stop)
            with k.loop(last, start=first, step=self.per_byte) as p:
                (levels.at(p // self.per_byte).pointer + self.b.shape.strides[0]).prefetch()
                for step, level in enumerate(_centred(levels[p // self.per_byte, line], self.per_byte, zero)):
                    piece[p - start + step, line] = level * scale
        return piece.pointer, None

    def _multiply_row(self, task: Task) -> None:
        k, types = self.k, tuple(each.dtype for each in self.panels)
        routine = _row_routine(k.isa, static(self.depth), self.group, self.per_byte, types)
        with k.loop(task.last, start=task.first, step=NARROW_STREAMS) as panel:
            sums, panels = self.sums.at(panel - task.first).pointer, (each.at(panel).pointer for each in self.panels)
            k.invoke(routine, task.a + self.offsets[(0,)], task.last - panel, sums, self.sums.shape.strides[0], *panels)


@cache
def _row_routine(isa: Isa, depth: int, group: int, per_byte: int, types: tuple[DType, ...]) -> Code:
    """One row times up to NARROW_STREAMS whole panels, while the next are prefetched. A group's sum is scaled once."""
    tile, k = tile_for(isa, FLOAT32), Function(isa)
    a, count = k.pointer_parameter(FLOAT32), k.integer_parameter()
    sums, sums_step = k.pointer_parameter(FLOAT32), k.integer_parameter()
    levels, *parameters = (k.pointer_parameter(dtype) for dtype in types)
    lanes, width, lines, groups = tile.lanes, tile.columns, depth // per_byte, -(-depth // group)
    streams = [(count - 1).at_most(stream) for stream in range(NARROW_STREAMS)]  # spare ones repeat the last panel
    cells = [(stream, column) for stream in streams for column in range(0, width, lanes)]
    nothing = k.constant(0, FLOAT32).splat(lanes)
    totals = [k.var(nothing) for _ in cells]
    with k.loop(groups) as number:
        places = [(stream * groups + number) * width + column for stream, column in cells]
        scales, *zeros = ([pointer + place for place in places] for pointer in parameters)
        centres = [zero.load(lanes).convert(INT32) for zero in zeros[0]] if zeros else [None] * len(cells)
        for pointer in parameters:
            for element in range(0, NARROW_STREAMS * width, CACHE_LINE // pointer.dtype.itemsize):
                (pointer + (number + groups) * (NARROW_STREAMS * width) + element).prefetch()
        partial, first = [k.var(nothing) for _ in cells], number * (group // per_byte)
        with k.loop((first + group // per_byte).at_most(lines), start=first) as line:
            for following in range(
                NARROW_STREAMS, 2 * NARROW_STREAMS
            ):  # memory yields more to several streams than to one
                (levels + line * width + following * lines * width).prefetch()
            factors = [a[line * per_byte + step] for step in range(per_byte)]
            for (stream, column), centre, total in zip(cells, centres, partial, strict=True):
                stored = (levels + stream * (lines * width) + line * width + column).load(lanes)
                for factor, level in zip(factors, _centred(stored, per_byte, centre), strict=True):
                    total.value = factor.multiply_add(level, total.value)
        for total, part, scale in zip(totals, partial, scales, strict=True):
            total.value = part.value.multiply_add(scale.load(lanes), total.value)
    for (stream, column), total in zip(cells, totals, strict=True):
        (sums + (stream * sums_step + column)).store(total.value)
    return k.code()

"""Floats times weights that stay narrow in memory."""

import itertools
from collections.abc import Sequence
from functools import cache

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, INT8, INT32, DType
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Pieces, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.microkernel import WORD, Microkernel
from fusile.targets.cpu.microkernels.routines import NARROW_STREAMS
from fusile.targets.cpu.ops.packed_quantized import NIBBLES, PackedDequantizingMatMul


@kernel(PackedDequantizingMatMul)
def dequantizing_matmul(k: Kernel, op: PackedDequantizingMatMul, result: Epilogue, a: Tensor, *panels: Tensor) -> None:
    DequantizingProduct(k, op, result, a, panels).write()


def _unit(per_line: int) -> float:
    """What a 1 from `_centred` stands for."""
    return 2.0**-24 if per_line == NIBBLES else 1


def _zero_points(stored: Value, per_line: int) -> Value:
    """As `_centred` takes them: for nibbles, in each byte of a word."""
    wide = stored.convert(INT32)
    return ((wide & 0xFF) * 0x01010101).bitcast(INT8) if per_line == NIBBLES else wide


def _centred(line: Value, per_line: int, zero: Value | None) -> list[Value]:
    """The levels in a line less their zero points, as floats.

    Nibbles are centred four at a time. Then one shuffle takes each to the top of its word, where its sign counts.
    """
    if per_line == 1:
        return [(line.convert(INT32) if zero is None else line.convert(INT32) - zero).convert(FLOAT32)]
    halves = [(half & 0x0F0F0F0F).bitcast(INT8) for half in (line, line >> 4)]
    count, levels = halves[0].lanes, []
    for half, byte in itertools.product([each if zero is None else each - zero for each in halves], range(WORD)):
        picks = [at - (WORD - 1) + byte if at % WORD == WORD - 1 else count for at in range(count)]
        levels.append(half.shuffle(picks, half.like(0).splat(count)).bitcast(INT32).convert(FLOAT32))
    return levels


def _prefetch(start: Pointer, count: int) -> None:
    for element in range(0, count, CACHE_LINE // start.dtype.itemsize):
        (start + element).prefetch()


class DequantizingProduct(BlockedProduct):
    """Several rows share a piece that is dequantized in cache. One row reads the levels itself."""

    def __init__(
        self, k: Kernel, op: PackedDequantizingMatMul, result: Epilogue, a: Tensor, panels: Sequence[Tensor]
    ) -> None:
        super().__init__(k, op, result, a, panels[0], 0)
        self.group, self.per_line, self.panels = op.group, op.per_line, panels

    def _pieces(self, task: Task, panel: Value, start: Value, length: Value) -> Pieces:
        k, (levels, scales, *zeros) = self.k, (each.at(panel) for each in self.panels)
        per_line, columns = self.per_line, Lanes(k.index(0), self.tile.columns)
        piece = self._scratch_piece(2 * per_line)
        lines, top, bottom = self.group // per_line, start // per_line, (start + length + (per_line - 1)) // per_line
        with k.loop((bottom + (lines - 1)) // lines, start=top // lines) as group:
            scale = scales[group, columns] * _unit(per_line)
            zero = _zero_points(zeros[0][group, columns], per_line) if zeros else None
            with k.loop(((group + 1) * lines).at_most(bottom), start=(group * lines).at_least(top)) as line:
                _prefetch(levels.at(line).pointer + self.b.shape.strides[0], self.tile.columns)
                for step, level in enumerate(_centred(levels[line, columns], per_line, zero)):
                    piece[(line - top) * per_line + step, columns] = level * scale
        yield piece.at(start % per_line).pointer, None

    def _multiply_row(self, task: Task) -> None:
        k, types = self.k, tuple(each.dtype for each in self.panels)
        routine = _row_routine(self.tile, static(self.depth), self.group, self.per_line, types)
        with k.loop(task.last, start=task.first, step=NARROW_STREAMS) as panel:
            sums, panels = self.sums.at(panel - task.first).pointer, (each.at(panel).pointer for each in self.panels)
            k.invoke(routine, task.a + self.offsets[(0,)], task.last - panel, sums, self.sums.shape.strides[0], *panels)


@cache
def _row_routine(tile: Microkernel, depth: int, group: int, per_line: int, types: tuple[DType, ...]) -> Code:
    """One row times up to NARROW_STREAMS whole panels, while the next are prefetched. A group's sum is scaled once."""
    k = Function(tile.isa)
    a, count = k.pointer_parameter(FLOAT32), k.integer_parameter()
    sums, sums_step = k.pointer_parameter(FLOAT32), k.integer_parameter()
    levels, *parameters = (k.pointer_parameter(dtype) for dtype in types)
    lanes, width, lines, groups = tile.lanes, tile.columns, depth // per_line, -(-depth // group)
    streams = [(count - 1).at_most(stream) for stream in range(NARROW_STREAMS)]  # spare ones repeat the last panel
    cells = [(stream, column) for stream in streams for column in range(0, width, lanes)]
    nothing = k.constant(0, FLOAT32).splat(lanes)
    totals = [k.var(nothing) for _ in cells]
    with k.loop(groups) as number:
        places = [(stream * groups + number) * width + column for stream, column in cells]
        scales, *zeros = ([pointer + place for place in places] for pointer in parameters)
        centres = [_zero_points(zero.load(lanes), per_line) for zero in zeros[0]] if zeros else [None] * len(cells)
        for pointer in parameters:
            _prefetch(pointer + (number + groups) * (NARROW_STREAMS * width), NARROW_STREAMS * width)
        partial, first = [k.var(nothing) for _ in cells], number * (group // per_line)
        with k.loop((first + group // per_line).at_most(lines), start=first) as line:
            for following in range(NARROW_STREAMS, 2 * NARROW_STREAMS):  # memory yields more to several streams
                _prefetch(levels + line * width + following * lines * width, width)
            factors = [a[line * per_line + step] for step in range(per_line)]
            for (stream, column), centre, total in zip(cells, centres, partial, strict=True):
                stored = (levels + stream * (lines * width) + line * width + column).load(lanes)
                for factor, level in zip(factors, _centred(stored, per_line, centre), strict=True):
                    total.value = factor.multiply_add(level, total.value)
        for total, part, scale in zip(totals, partial, scales, strict=True):
            total.value = (part.value * _unit(per_line)).multiply_add(scale.load(lanes), total.value)
    for (stream, column), total in zip(cells, totals, strict=True):
        (sums + (stream * sums_step + column)).store(total.value)
    return k.code()

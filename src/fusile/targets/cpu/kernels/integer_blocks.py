"""Quantizing activations in blocks, and multiplying them with narrow weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product

import numpy as np

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from fusile.ops.quantize import RoundInBlocks
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.microkernel import WORD, Microkernel, Totals
from fusile.targets.cpu.microkernels.ssse3 import BytePairs
from fusile.targets.cpu.ops.integer_blocks import TRAILER, PackedBlockMatMul, QuantizeBlocks
from fusile.targets.cpu.ops.packed_quantized import LARGEST_NIBBLE, NIBBLES

_EACH_BYTE = 0x01010101
_ROW_UNROLL, _TILE_UNROLL = 8, 2  # lines. With more, LLVM regroups the sums of a tile until they spill
_AHEAD = 4096  # bytes, by which a single row's prefetches lead


@kernel(QuantizeBlocks)
def quantize_blocks(k: Kernel, op: QuantizeBlocks, result: Tensor, x: Tensor) -> None:
    *rows, depth = x.dims
    with k.parallel(rows, depth) as row:
        for block in k.vector_loop(depth, op.block):
            values = x[*row, block].splat(op.block)
            sizes = values.bitcast(INT32) & np.iinfo(INT32).max  # as integers, NaN is the greatest
            peak = sizes.fold(Value.at_least)
            scale = (peak.bitcast(FLOAT32) / RoundInBlocks.limit).at_least(RoundInBlocks.least_scale)
            levels = (values / scale).nearest_integer()
            start = block.start // op.block * (op.block + TRAILER)
            parts = {0: levels.convert(INT8), op.block: scale, op.block + WORD: levels.fold(Value.__add__)}
            with k.masked(None):
                for offset, part in parts.items():
                    stored = part.bitcast(UINT8)
                    result[*row, Lanes(start + offset, stored.lanes)] = stored


@kernel(PackedBlockMatMul)
def block_matmul(k: Kernel, op: PackedBlockMatMul, result: Epilogue, blocks: Tensor, *panels: Tensor) -> None:
    _BlockProduct(k, op, result, blocks, panels).write()


@dataclass(frozen=True)
class _Panel:
    """What a routine needs to know of the weights that it reads."""

    block: int
    group: int
    nibbles: bool
    scales: DType | None
    zero: int | None


def _lines(words: Value, nibbles: bool) -> list[Value]:
    return [half & LARGEST_NIBBLE * _EACH_BYTE for half in (words, words >> 4)] if nibbles else [words]


class _BlockProduct(BlockedProduct):
    """Tiles share a panel whose nibbles are unpacked in cache. Fewer rows read the weights as they lie."""

    def __init__(
        self, k: Kernel, op: PackedBlockMatMul, result: Epilogue, blocks: Tensor, panels: Sequence[Tensor]
    ) -> None:
        super().__init__(k, op, result, blocks, panels[0], 0)
        self.tile, self.may_be_one_row, self.inlines = replace(self.tile, chain=op.chain), False, False
        self.panels, self.blocks = panels, static(self.depth) // (op.block + TRAILER)
        self.stored = _Panel(op.block, op.group, op.nibbles, panels[1].dtype if op.scaled else None, op.zero)

    def _multiply(self, task: Task, inlined: Value) -> None:
        k, tile = self.k, self.tile
        size = self.b.shape.strides[0] * WORD
        tiles = (task.rows + (tile.rows - 1)) // tile.rows
        with k.loop(task.last, start=task.first) as panel:
            levels, *parameters = (each.at(panel).pointer for each in self.panels)
            shared = task.a, self.offsets.pointer, task.rows, self.sums.at(panel - task.first).pointer, self.blocks
            with k.when(few := task.rows < tile.rows):
                routine = _routine(replace(tile, rows=1), self.stored)
                k.invoke(routine, *shared, levels.cast(UINT8) + _AHEAD, CACHE_LINE, levels, *parameters)
            with k.when(~few):
                following = (panel + 1 < task.last).select(panel + 1, task.then)
                form, lines = self._as_bytes(panel)
                pace = (k.index(size) // (tiles * (self.blocks * _prefetches(tile, form))) + 1).at_most(CACHE_LINE)
                needed = parameters if form.zero == self.stored.zero else parameters[:-1]
                k.invoke(_routine(tile, form), *shared, self.b.at(following).pointer, pace, lines, *needed)

    def _as_bytes(self, panel: Value) -> tuple[_Panel, Pointer]:
        """Nibbles also move to one zero point, which is cheaper to take off, unless larger levels could saturate."""
        k, stored, columns = self.k, self.stored, Lanes(self.k.index(0), self.tile.columns)
        if not stored.nibbles:
            return stored, self.b.at(panel).pointer
        moves, per_block = stored.zero is None and not self.tile.saturates, stored.block // NIBBLES
        lines = k.scratch(INT32, self.b.dims[1], 2, self.tile.columns)
        with k.loop(self.blocks) as block:
            if moves:
                zeros = self.panels[-1][panel, block // stored.group, columns].convert(INT32)
                shift = (LARGEST_NIBBLE - zeros) * _EACH_BYTE
            with k.loop((block + 1) * per_block, start=block * per_block) as line:
                for half, words in enumerate(_lines(self.b[panel, line, columns], nibbles=True)):
                    lines[line, half, columns] = words + shift if moves else words
        return replace(stored, nibbles=False, zero=LARGEST_NIBBLE if moves else stored.zero), lines.pointer


def _prefetches(micro: Microkernel, panel: _Panel) -> int:
    """For each block. A single row must fetch as much as it reads, and tiles take turns."""
    size = panel.block * micro.columns // (2 if panel.nibbles else 1)
    return -(-size // (CACHE_LINE * (1 if micro.rows == 1 else 2 * micro.rows)))


@cache
def _routine(micro: Microkernel, panel: _Panel) -> Code:
    """Any number of rows times a whole panel. Memory from `ahead` on is prefetched, in steps of `pace` bytes."""
    k, width = Function(micro.isa), micro.columns
    integer, pointer = k.integer_parameter, k.pointer_parameter
    a, offsets, rows, sums, blocks = pointer(UINT8), pointer(), integer(), pointer(FLOAT32), integer()
    ahead, pace, levels = pointer(UINT8), integer(), pointer(INT32)
    scales = None if panel.scales is None else pointer(panel.scales)
    zeros = pointer(UINT8) if panel.zero is None else None
    fetched, starts = k.var(0), range(0, width, micro.lanes)
    block_words = panel.block // (NIBBLES if panel.nibbles else WORD) * width

    def vectors(line: Pointer) -> list[Value]:
        if micro.rows == 1:
            (line.cast(UINT8) + _AHEAD // 8).prefetch()
        return [(line + start).load(micro.lanes) for start in starts]

    with k.loop(rows, step=micro.rows) as top:
        left = [a + offsets[(top + row).at_most(rows - 1)] for row in range(micro.rows)]
        totals = [[k.var(k.constant(0, FLOAT32).splat(micro.lanes)) for _ in starts] for _ in left]
        with k.loop(blocks) as block:
            for _ in range(_prefetches(micro, panel)):
                (ahead + fetched.value).prefetch()
                fetched.value += pace
            records, group = [row + block * (panel.block + TRAILER) for row in left], block // panel.group * width
            added = [(record + (panel.block + WORD)).cast(INT32)[0].splat(micro.lanes) for record in records]
            common = 0 if panel.zero is None else micro.centre - panel.zero
            exact = _block_sums(micro, panel, records, levels + block * block_words, [x * common for x in added])
            points = vectors(zeros + group) if zeros else []
            excesses = [(micro.centre - point.convert(INT32)).convert(FLOAT32) for point in points]
            factors = vectors(scales + group) if scales else [k.constant(1, FLOAT32)] * len(starts)
            for record, amount, row, own in zip(records, added, totals, exact, strict=True):
                scale = (record + panel.block).cast(FLOAT32)[0]
                for at, (total, part, factor) in enumerate(zip(row, own, factors, strict=True)):
                    centred = part.convert(FLOAT32)
                    if zeros:  # whole numbers, so this is exact
                        centred = amount.convert(FLOAT32).multiply_add(excesses[at], centred)
                    total.value = (centred * factor).multiply_add(scale, total.value)
        for number, row in enumerate(totals):
            for start, total in zip(starts, row, strict=True):
                (sums + ((top + number) * width + start)).store(total.value)
    return k.code()


def _block_sums(
    micro: Microkernel, panel: _Panel, records: Sequence[Pointer], levels: Pointer, initial: Sequence[Value]
) -> list[list[Value]]:
    """Of one block, for each row's record and each vector of columns. A row's sums start from its `initial` value."""
    k, lanes, count, per_word = Function.of(levels), micro.lanes, panel.block // WORD, 2 if panel.nibbles else 1

    def starting_from(values: Sequence[Value]) -> Totals:
        return [[k.var(value) for _ in range(micro.vectors)] for value in values]

    def add_to(sums: Totals, first: Operand, length: int, add: Callable[[Value, Value, Value], Value]) -> None:
        unrolled = min(length, _ROW_UNROLL if micro.rows == 1 else _TILE_UNROLL)
        with k.loop(length // unrolled) as turn:
            top = turn * (unrolled // per_word) + first // per_word
            for offset in range(0, unrolled, per_word):
                line = turn * unrolled + first + offset
                stored = levels + (top + offset // per_word) * micro.columns
                right = [_lines((stored + at * lanes).load(lanes), panel.nibbles) for at in range(micro.vectors)]
                for half, (record, row) in product(range(per_word), zip(records, sums, strict=True)):
                    left = record.cast(INT32)[line + half].splat(lanes)
                    for total, lines in zip(row, right, strict=True):
                        total.value = add(total.value, lines[half], left)

    totals = starting_from(initial)
    if isinstance(micro, BytePairs) and micro.chain > 1:
        with k.loop(count, step=micro.chain) as first:
            halves = starting_from([k.constant(0, INT16).splat(2 * lanes)] * len(records))
            add_to(halves, first, micro.chain, lambda x, a, b: x + micro.halves(a, b))
            for total, part in zip(chain(*totals), chain(*halves), strict=True):
                total.value += micro.widened(part.value)
    else:
        add_to(totals, 0, count, lambda x, a, b: micro.add(x, [(a, b)]))
    return [[total.value for total in row] for row in totals]

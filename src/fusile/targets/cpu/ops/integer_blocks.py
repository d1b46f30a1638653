"""Products of activations that are quantized in blocks: integer sums within a block, and float sums of the blocks.

Here the weights are the unsigned operand of the dot product. So their zero point costs the sum of a block's
activations, which all columns share.
"""

from dataclasses import dataclass

import numpy as np

from fusile.ir.dims import Size, ceil_divide
from fusile.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.quantize import RoundInBlocks
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.packed import Blocked, from_words, unpacked
from fusile.targets.cpu.ops.packed_quantized import from_nibbles

TRAILER = 2 * WORD  # bytes


@dataclass(frozen=True)
class QuantizeBlocks(Op, name="quantize_blocks"):
    """`round_in_blocks` as bytes. Each block's int8 levels are followed by its scale, and by their sum as int32."""

    block: int

    def infer(self, x: Shape) -> Shape:
        return Shape(UINT8, (*x.dims[:-1], ceil_divide(x.dims[-1], self.block) * (self.block + TRAILER)))

    def evaluate(self, x: Array) -> Array:
        steps, scales = RoundInBlocks(self.block).steps_and_scales(x)
        levels = np.nan_to_num(steps).astype(INT8)
        parts = (np.ascontiguousarray(x).view(UINT8) for x in (levels, scales, levels.sum(-1, INT32, keepdims=True)))
        return np.concatenate(list(parts), -1).reshape(*x.shape[:-1], levels.shape[-2] * (self.block + TRAILER))


@dataclass(frozen=True, kw_only=True)
class PackedBlockMatMul(Blocked, name="packed_block_matmul"):
    """`op(blocks, levels[, scales][, zeros])`: the result of `quantize_blocks` times panels of unsigned weights.

    A word holds four levels, or eight. A line of scales or of zero points serves `group` blocks.
    """

    columns: int
    block: int
    group: int
    nibbles: bool
    scaled: bool
    zero: int | None  # the zero point of all weights, if they have one in common
    chain: int  # how many consecutive lines may be summed in 16 bits

    def infer(self, blocks: Shape, *panels: Shape) -> Shape:
        return Shape(FLOAT32, (*blocks.dims[:-1], self.columns))

    def evaluate(self, blocks: Array, *panels: Array) -> Array:
        words, *parameters = (unpacked(each, self.columns) for each in panels)
        levels = from_nibbles(words) if self.nibbles else from_words(words, UINT8)
        count, group = len(levels) // self.block, self.group * self.block
        records = blocks.reshape(*blocks.shape[:-1], count, self.block + TRAILER)
        a = records[..., : self.block].view(INT8) * records[..., self.block : -WORD].view(FLOAT32)
        ones = np.ones((-(-count // self.group), 1), FLOAT32)
        scales = parameters[0].astype(FLOAT32) if self.scaled else ones
        zeros = parameters[-1] if self.zero is None else self.zero * ones
        return DequantizingMatMul(group=group).evaluate(a.reshape(*a.shape[:-2], len(levels)), levels, scales, zeros)

    def flops(self, result: Shape, blocks: Shape, *panels: Shape) -> Size:
        return 2 * result.elements * (blocks.dims[-1] // (self.block + TRAILER) * self.block)

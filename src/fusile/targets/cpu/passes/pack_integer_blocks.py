"""Packing the weights of a product whose activations are quantized in blocks."""

from dataclasses import replace

import numpy as np

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import INT16, UINT8, Array
from fusile.ir.module import Instruction
from fusile.ops.pointwise import Mul
from fusile.ops.quantize import RoundInBlocks
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.passes.quantize.rewrite_quantization import rounded_in_blocks
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.microkernels.catalogue import block_microkernel
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.integer_blocks import PackedBlockMatMul, QuantizeBlocks
from fusile.targets.cpu.ops.packed import Pack, as_words, extended
from fusile.targets.cpu.ops.packed_quantized import LARGEST_NIBBLE, as_nibbles
from fusile.targets.cpu.passes.pack_weights import stored_weights
from fusile.targets.cpu.planning.plans import Planner, plans_for


def pack_block_matmul(at: Instruction, isa: Isa, threads: int, choose: Planner) -> Instruction:
    """If the processor cannot sum these weights exactly, or no faster than floats, only the rounding is kept."""
    op, (a, *constants) = at.op, at.inputs
    assert isinstance(op, DequantizingMatMul)
    levels, scales, zeros = (x.op.evaluate() for x in constants)
    low = min(int(levels.min()), int(zeros.min()))
    span, common = max(int(levels.max()), int(zeros.max())) - low, zeros.min() == zeros.max()
    nibbles = span <= LARGEST_NIBBLE
    chain = _longest_chain(LARGEST_NIBBLE if nibbles else span, op.block, isa)
    if not chain:
        return replace(op, block=0)(rounded_in_blocks(a, op.block), *constants)
    plan, scaled = choose(at, plans_for(at, isa, threads)), len(scales) > 1
    unsigned, zeros = extended(_less(levels, low), 0, op.block), _less(zeros, low)
    arrays = [as_nibbles(unsigned) if nibbles else as_words(unsigned)]
    arrays += [stored_weights(scales, isa, least=0)] * scaled + [zeros] * (not common)
    packed = PackedBlockMatMul(
        columns=levels.shape[1],
        block=op.block,
        group=-(-op.group // op.block),
        nibbles=nibbles,
        scaled=scaled,
        zero=int(zeros[0, 0]) if common else None,
        chain=chain,
        **plan.attributes,
    )
    panels = (Literal(Pack(plan.microkernel.columns).evaluate(array))() for array in arrays)
    sums = packed(QuantizeBlocks(op.block)(a), *panels)
    return sums if scaled else Mul()(sums, Literal(scales[0])())


def _less(levels: Array, low: int) -> Array:
    """In bytes, which wrap around."""
    return levels.astype(UINT8) - UINT8.type(low % 256)


def _longest_chain(largest: int, block: int, isa: Isa) -> int:
    """How many lines of weights up to `largest` the microkernel can take at once; 0 if it cannot take them."""
    if (micro := block_microkernel(isa)) is None or largest > np.iinfo(UINT8).max:
        return 0
    if not micro.saturates:
        return 1
    safe = min(np.iinfo(INT16).max // (2 * largest * RoundInBlocks.limit), block // WORD)
    return 1 << safe.bit_length() >> 1

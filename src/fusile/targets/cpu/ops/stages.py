"""A *stage* is an instruction in the body of a kernel that runs other kernels, each on a part of its tensors."""

from dataclasses import dataclass

from fusile.ir.module import Instruction
from fusile.ops.fused import Fused
from fusile.targets.cpu.ops.packed import BlockedMatMul


@dataclass(frozen=True)
class Product:
    """A stage that is a matrix product, with or without an epilogue."""

    op: BlockedMatMul
    left: Instruction
    right: Instruction
    factors: tuple[Instruction, ...]  # that go with a right operand in panels, whole for any rows


def anchor_of(stage: Instruction) -> Instruction:
    """Or else the stage itself."""
    return (isinstance(stage.op, Fused) and stage.op.anchor) or stage


def anchor_operands(stage: Instruction) -> tuple[Instruction, ...]:
    """The anchor's operands, as the stage has them. Empty if any has another role in it too."""
    operands = stage.inputs
    if isinstance(stage.op, Fused) and stage.op.anchor:
        outer = dict(zip(stage.op.body.parameters.values(), stage.inputs, strict=True))
        operands = tuple(outer[x] for x in stage.op.anchor.inputs if len(x.readers) == 1)
    return operands if len(set(operands)) == len(anchor_of(stage).inputs) else ()


def product_in(at: Instruction) -> Product | None:
    op, operands = anchor_of(at).op, anchor_operands(at)
    return Product(op, operands[0], operands[1], operands[2:]) if isinstance(op, BlockedMatMul) and operands else None

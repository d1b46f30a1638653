"""Storing weights in the order in which kernels read them."""

from functools import cache

from fusile.ir.builtins import Literal
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Order
from fusile.ops.matmul import MatMul
from fusile.ops.views import Transpose, inverse_order
from fusile.ops.window import Convolution, channels_last
from fusile.passes.rewriting import rewrite, rule


def _order(at: Instruction) -> Order:
    """The depth runs along memory, which every matrix unit can take. A depthwise kernel wants channels there."""
    rank = at.inputs[1].shape.rank
    if isinstance(at.op, Convolution):
        return (*range(1, rank), 0) if at.op.is_depthwise(at.inputs[1].shape) else channels_last(rank)
    return (*range(rank - 2), rank - 1, rank - 2)


def arrange_weights(module: Module) -> None:
    @cache  # layers may share weights
    def arranged(weights: Instruction, order: Order) -> Instruction:
        return Transpose(inverse_order(order))(Literal(weights.op.evaluate().transpose(order))())

    @rule(MatMul, Convolution)
    def arrange(at: Instruction) -> Instruction | None:
        x, weights, *others = at.inputs
        return at.op(x, arranged(weights, _order(at)), *others) if isinstance(weights.op, Literal) else None

    rewrite(module, [arrange])

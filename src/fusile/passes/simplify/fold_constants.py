"""Computing at compile time what depends on literals alone."""

from fusile.ir.builtins import Literal
from fusile.ir.evaluate import evaluate_constant, fold
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ops.quantize import DequantizeLinear
from fusile.ops.views import Broadcast
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.rewriting import constant_data, rewrite, rule
from fusile.passes.runner import takes_module

_SMALL = 1 << 16  # elements


@rule(Op)
def fold_constant(at: Instruction) -> Instruction | None:
    """A result far larger than its operands stays an instruction: it is cheaper to compute than to store.

    Quantized weights stay quantized too, until a target has had the chance to read them as they are.
    """
    stays = isinstance(at.op, Literal | Broadcast | DequantizeLinear) or at.op.binds
    if stays or not isinstance(elements := at.shape.elements, int):
        return None
    known = [
        data for operand in at.inputs if not operand.shape.dynamic and (data := constant_data(operand)) is not None
    ]
    if len(known) < len(at.inputs) or elements > max(_SMALL, 4 * sum(data.size for data in known)):
        return None
    return fold(at, [evaluate_constant(operand) for operand in at.inputs])


@takes_module
def fold_constants(module: Module) -> None:
    forget_sharing(module)
    rewrite(module, [fold_constant])

"""Compiling a program whose buffers the user has chosen, with the public passes, without undoing a choice.

Rewrites across instructions are unsound once values share memory. So each instruction that is not yet a kernel is
compiled alone, and its result goes where the user has put it.
"""

from collections.abc import Sequence

from fusile.ir.builtins import Allocate, Element, Literal, Parameter, Return
from fusile.ir.control_op import ControlOp
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Transfer
from fusile.ops.cache import Append
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor
from fusile.ops.memory import InPlace, Lowered, operands_of, redirect_result, unwrapped
from fusile.ops.pointwise import Contiguous
from fusile.passes.memory.aliases import Aliases
from fusile.passes.runner import Pass, run_passes
from fusile.targets.cpu.kernels.writing import has_kernel


def has_own_buffers(module: Module) -> bool:
    """Bodies, devices and a stream's cache bring buffers that the user's choices did not reckon with."""
    if not any(isinstance(at.op, Lowered | InPlace) for at in module):
        return False
    foreign = any(isinstance(at.op, ControlOp | Transfer | Append) for at in module)
    return not foreign and all(_is_kernel(at) for at in module if at.op.result_count > 1)


def _is_kernel(at: Instruction) -> bool:
    op = unwrapped(at.op)
    steps = [x for x in op.body if x.inputs and not isinstance(x.op, Return)] if isinstance(op, Fused) else [at]
    ready = all(x.viewed or (has_kernel(x) and not isinstance(unwrapped(x.op), Anchor)) for x in steps)
    return ready and has_kernel(at) and op.accepts(*(x.shape for x in operands_of(at)))


def copy_overwritten_inputs(module: Module) -> None:
    """The passes may have been told of a donation that `compile` is not."""
    aliases = Aliases.of(module)
    written = {aliases.root[at] for at in module if at.op.writes_into is not None}
    for parameter in module.parameters.values():
        if parameter in written and isinstance(parameter.op, Parameter) and not parameter.op.donated:
            readers = list(parameter.readers)
            copy = module.insert(_copy(parameter, Allocate(parameter.shape)()), before=module.after(parameter))
            for reader in readers:
                module.set_inputs(reader, [copy if x is parameter else x for x in reader.inputs])


def _copy(value: Instruction, buffer: Instruction) -> Instruction:
    return Lowered(Contiguous(), pinned=True)(value, buffer)


def compile_singly(module: Module, steps: Sequence[Pass]) -> None:
    """`steps` turn a module into kernels with buffers."""
    for at in module:
        op, operands = unwrapped(at.op), operands_of(at)
        computes = op.pure and not op.binds and not at.viewed and not isinstance(op, Literal | Element)
        if computes and all(x.shape.is_numeric for x in (at, *operands)) and not _is_kernel(at):
            home = at.aliased or module.insert(Allocate(at.shape)(), before=at)
            result = module.insert(_alone(at, steps), before=at, origins=at.origins)
            fresh = isinstance(result.op, Lowered) and result not in operands and not result.readers
            if fresh and not isinstance(at.op, InPlace) and result.shape.same_layout(home.shape):
                redirect_result(result, home)
            else:
                result = _copy(result, home)
            module.substitute(at, result)


def _alone(at: Instruction, steps: Sequence[Pass]) -> Instruction:
    alone, outer = Module(), dict[Instruction, Instruction]()

    def stand_in(operand: Instruction) -> Instruction:
        if isinstance(operand.op, Literal):
            return operand.op()
        outer[parameter := alone.add_parameter(f"x{len(outer)}", operand.shape)] = operand
        return parameter

    alone.add_return([alone.insert(unwrapped(at.op)(*map(stand_in, operands_of(at))))])
    run_passes(alone, steps)
    for inner in alone:
        if inner not in outer:
            outer[inner] = inner.op(*(outer[x] for x in inner.inputs))
    return outer[alone.results[0]]

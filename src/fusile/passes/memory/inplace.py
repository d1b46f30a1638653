"""Writing results over operands that are no longer needed."""

from collections.abc import Callable, Collection

from fusile.ir.builtins import Allocate, Buffer, Literal, Parameter, Place
from fusile.ir.module import Instruction, Module
from fusile.ops.fused import Fused
from fusile.ops.matmul import Contraction
from fusile.ops.memory import InPlace, Lowered, Written, operands_of, redirect_result, results_of, unwrapped
from fusile.ops.views import Identity, Reshape
from fusile.passes.memory.aliases import Aliases
from fusile.passes.runner import takes_module

Priority = Callable[[Instruction, int], float]


def default_priority(at: Instruction, operand: int) -> float:
    """The side that a convolution or a matmul produced comes first."""
    source = at.inputs[operand]
    while isinstance(source.op, Identity | Reshape):
        source = source.inputs[0]
    op = unwrapped(source.op)
    return 2 if isinstance(op.anchor.op if isinstance(op, Fused) and op.anchor else op, Contraction) else 1


@takes_module
def inplace(module: Module, priority: Priority = default_priority, donate: Collection[str] = ()) -> None:
    """Turns `op` into `inplace.op` wherever an operand has the result's layout and is dead afterwards.

    `priority(instruction, operand)` ranks the candidates. The highest wins, the leftmost of equals, and one that is
    not above zero is never taken. `donate` names parameters that may be overwritten.
    """
    module.seal()
    if donate:
        module.donate(donate)
    aliases, chosen = Aliases(module), dict[Instruction, int]()
    for at in aliases.place:
        taken = [at.inputs.index(x) for x in results_of(at) if x is not at]
        for result in _values_of(at):
            candidates = _candidates(at, result, taken, aliases)
            ranks = {operand: priority(at, operand) for operand in candidates}
            if ranks and ranks[best := max(ranks, key=ranks.__getitem__)] > 0:
                chosen[result] = best
                taken.append(best)
        aliases.visit(at, overwrites=_writer_of(at).inputs[chosen[at]] if at in chosen else None)
    for at, operand in chosen.items():
        if isinstance(at.op, Written):
            redirect_result(at, _writer_of(at).inputs[operand])
        else:
            module.substitute(at, InPlace(unwrapped(at.op), operand)(*operands_of(at)))


def _values_of(at: Instruction) -> list[Instruction]:
    """The instructions that stand for the results of `at`."""
    return [at] if at.shape.is_numeric else [reader for reader in at.readers if isinstance(reader.op, Written)]


def _writer_of(value: Instruction) -> Instruction:
    return value.inputs[1] if isinstance(value.op, Written) else value


def _candidates(at: Instruction, result: Instruction, taken: Collection[int], aliases: Aliases) -> list[int]:
    """The operands that could take one `result` of `at`. Those that are `taken` get its other results."""
    if isinstance(at.op, Lowered) and not (result.aliased and isinstance(result.aliased.op, Allocate)):
        return []  # the result has to be in an output or in a concat
    overwritable = list(at.op.overwritable(*at.input_shapes))

    def conflicts(target: Instruction, index: int) -> bool:
        """A kernel may read the very element that it is about to write, but no other."""
        other = at.inputs[index]
        if aliases.root[other] is not aliases.root[target]:
            return False
        in_step = index in overwritable and index not in taken and other.shape.same_layout(target.shape)
        return aliases.may_overlap(target, other) and not (in_step and aliases.offset[other] == aliases.offset[target])

    return [
        index
        for index in overwritable
        if result.shape.same_layout((target := at.inputs[index]).shape)
        and _is_writable(aliases.root[target])
        and not any(conflicts(target, other) for other in range(len(at.inputs)))
        and not any(aliases.may_overlap(target, value) for value in aliases.read_later(target, at))
    ]


def _is_writable(root: Instruction) -> bool:
    if isinstance(root.op, Parameter):
        return root.op.donated
    if isinstance(root.op, Place):
        return False  # the plan has given its memory to others after its last read
    owns_result = root.op.pure and all(shape.is_numeric for shape in root.input_shapes)
    return isinstance(root.op, Buffer) or (owns_result and not isinstance(root.op, Literal))

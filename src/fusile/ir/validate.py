"""The invariants of a module, which every pass must keep."""

from fusile.ir.builtins import Buffer, Literal, Parameter, Return
from fusile.ir.module import Instruction, Module


class InvalidModule(AssertionError):
    """A bug in a pass, not a user's mistake."""


def validate(module: Module) -> None:
    instructions = list(module)
    defined: set[Instruction] = set()
    for place, instruction in enumerate(instructions):
        if fault := _fault(instruction, defined, last=place == len(instructions) - 1):
            raise InvalidModule(f"instruction {place} ({instruction.op.name}) {fault}")
        defined.add(instruction)


def _fault(instruction: Instruction, defined: set[Instruction], last: bool) -> str | None:
    if not defined.issuperset(instruction.inputs):
        return "reads a value that does not stand before it"
    if any(instruction not in operand.readers for operand in instruction.inputs):
        return "is missing from its operand's readers"
    if any(reader.module is None or instruction not in reader.inputs for reader in instruction.readers):
        return "lists a reader that does not read it"
    if isinstance(instruction.op, Return) and not last:
        return "returns before the end"
    if (shape := instruction.op.infer(*instruction.input_shapes)) != instruction.shape:
        return f"has the shape {instruction.shape}, but its operator gives {shape}"
    if instruction.op.writes_into is not None:
        owner = instruction
        while owner.aliased and not isinstance(owner.op, Buffer):
            owner = owner.aliased
        if isinstance(owner.op, Literal) or (isinstance(owner.op, Parameter) and not owner.op.donated):
            return f"overwrites a {owner.op.name}"
    return None

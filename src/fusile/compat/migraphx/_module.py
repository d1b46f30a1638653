"""Modules and their instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fusile.builder.value import Value
from fusile.compat.migraphx import _macros, _operators, _shape
from fusile.compat.migraphx._argument import argument
from fusile.compat.migraphx._shape import native_shape
from fusile.errors import FusileError
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import TupleShape
from fusile.ops.control import Branch
from fusile.ops.views import Identity

_RENAMED = {"parameter": "@param", "literal": "@literal", "return": "@return", "matmul": "dot", "branch": "if"}


@contextmanager
def _computing(name: str) -> Iterator[None]:
    try:
        yield
    except (FusileError, TypeError, ValueError, AttributeError, IndexError) as error:  # from ill-typed attributes
        raise FusileError(f"Error in compute_shape of: {name}: {error}") from error


@dataclass(frozen=True)
class instruction_ref:
    _instruction: Instruction
    _module: module = field(compare=False, repr=False)

    def shape(self) -> _shape.shape:
        return _shape.shape._of(self._instruction.shape)

    def op(self) -> _operators.op:
        """As the user gave it. For any other instruction, only the name is known."""
        own = self._instruction.op.name
        return self._module._given.get(self._instruction) or _operators.op._named(_RENAMED.get(own, own))

    def name(self) -> str:
        return self.op().name()

    def inputs(self) -> list[instruction_ref]:
        return [instruction_ref(operand, self._module) for operand in self._instruction.inputs]


class module:
    """A branch may read the instructions of the modules around it. Fusile's are closed, so those become parameters."""

    def __init__(self, native: Module, *, is_main: bool) -> None:
        self._native, self._is_main = native, is_main
        self._given: dict[Instruction, _operators.op] = {}
        self._captures: dict[instruction_ref, Instruction] = {}

    def add_parameter(self, name: str, shape: _shape.shape) -> instruction_ref:
        return instruction_ref(self._native.add_parameter(name, native_shape(shape)), self)

    def add_literal(self, data: ArrayLike) -> instruction_ref:
        dims = native_shape(argument(data).get_shape()).dims
        return instruction_ref(self._native.add_literal(np.asarray(data) if dims else np.reshape(data, ())), self)

    def add_instruction(
        self, op: _operators.op, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> instruction_ref:
        if not isinstance(op, _operators.op):
            raise FusileError(f"add_instruction takes a migraphx.op, not {op!r}.")
        operands = self._own(args)
        with _computing(op.name()):
            result = self._branch(operands, mod_args) if op.name() == "if" else self._built(op, operands, mod_args)
        self._given[self._native.insert(result)] = op
        return instruction_ref(result, self)

    def add_macro(
        self, macro: _macros.macro, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> list[instruction_ref]:
        """The macro's results."""
        if not isinstance(macro, _macros.macro):
            raise FusileError(f"{macro!r} is not a migraphx.macro.")
        operands = self._own(args)
        with _computing(macro.name()):
            return [instruction_ref(self._native.insert(self._built(macro, operands, mod_args)), self)]

    def insert_macro(
        self,
        ins: instruction_ref,
        macro: _macros.macro,
        args: Sequence[instruction_ref],
        mod_args: Sequence[module] = (),
    ) -> list[instruction_ref]:
        """`add_macro`, before the instruction `ins`."""
        if not isinstance(ins, instruction_ref) or ins._module is not self:
            raise FusileError(f"{ins!r} is not an instruction of this module.")
        before, operands, known = ins._instruction, self._own(args), list(self._native)
        late = [at for at in known[known.index(before) :] if at in operands]
        if before in late or any(at.inputs for at in late):  # parameters and literals can move up
            raise FusileError(f"The macro cannot stand before {before!r}: it reads that, or what is computed later.")
        results, old = self.add_macro(macro, args, mod_args), set(known)
        for at in [*late, *(at for at in self._native if at not in old)]:
            self._native.move(at, before)
        return results

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        return instruction_ref(self._native.add_return(self._own(args)), self)

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        results = self._own(args)
        self._native.set_inputs(ending := self._native.seal(), results)
        return instruction_ref(ending, self)

    def _built(
        self, maker: _operators.op | _macros.macro, operands: Sequence[Instruction], modules: Sequence[module]
    ) -> Instruction:
        """A new instruction, even for what changes nothing."""
        if modules:
            raise FusileError("only `if` takes modules")
        result = maker._build(self._native, [Value(operand) for operand in operands]).instruction
        return Identity()(result) if result in operands else result

    def _own(self, args: Sequence[instruction_ref]) -> list[Instruction]:
        if not isinstance(args, Sequence) or not all(isinstance(arg, instruction_ref) for arg in args):
            raise FusileError(f"The arguments are a list of instructions, not {args!r}.")
        return [arg._instruction if arg._module is self else self._capture(arg) for arg in args]

    def _capture(self, outer: instruction_ref) -> Instruction:
        if self._is_main:
            raise FusileError(f"{outer._instruction!r} is not an instruction of this module.")
        if outer not in self._captures:
            shape = outer._instruction.shape.as_standard()
            self._captures[outer] = self._native.add_parameter(f"outer{len(self._captures)}", shape)
        return self._captures[outer]

    def _branch(self, operands: Sequence[Instruction], branches: Sequence[module]) -> Instruction:
        if (
            len(operands) != 1
            or len(branches) != 2
            or any(len(x._native.parameters) > len(x._captures) for x in branches)
        ):
            raise FusileError("it takes a condition, and two modules without parameters")
        then, otherwise = (branch._native.copy() for branch in branches)
        first, second = (TupleShape(*(x.shape.as_standard() for x in body.seal().inputs)) for body in (then, otherwise))
        if first != second:
            raise FusileError(f"its branches give {list(first.parts)} and {list(second.parts)}")
        captured = self._own([outer for branch in branches for outer in branch._captures])
        condition = Value(operands[0]).reshape().astype(np.dtype(bool)).instruction
        return Branch(then, otherwise, result=first)(condition, *captured)

    def __iter__(self) -> Iterator[instruction_ref]:
        return (instruction_ref(at, self) for at in self._native)

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return str(self._native)

"""Running a module in NumPy, at any stage of compilation. This defines what a program means."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.errors import FusileError, OperandError
from fusile.ir.builtins import Buffer, Element, Literal, Parameter, Place, Return
from fusile.ir.capacity import bytes_at, check_memory
from fusile.ir.control_op import Call, ControlOp
from fusile.ir.dims import Dim, value_of
from fusile.ir.guards import Guard, WrongGuess
from fusile.ir.inputs import TensorInfo, bind_sizes, paired_dims
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.op import Transfer
from fusile.ir.shape import CompoundShape, Shape

Observer = Callable[[Instruction, Any, Mapping[str, int]], None]  # also gets the symbols known so far


def evaluate(
    module: Module, arguments: Sequence[Any], sizes: Mapping[str, int] | None = None, observe: Observer | None = None
) -> list[Any]:
    """The results, as new arrays. `sizes` holds symbols that the parameters do not give. `observe` sees bodies too."""
    known = dict(sizes or {})
    bind_sizes([TensorInfo(name, at.shape) for name, at in module.parameters.items()], arguments, known)
    pending = check_guards(module.guards, known)
    values = dict(zip(module.parameters.values(), arguments, strict=True))
    unread = {instruction: len(instruction.readers) for instruction in module}
    if any(instruction.op.writes_into is not None for instruction in unread):
        values = {parameter: fresh_copy(value) for parameter, value in values.items()}  # the caller's stay intact

    def call(body: Module, operands: Sequence[Any]) -> list[Any]:
        return evaluate(body, operands, known, observe)

    for instruction in unread:
        if isinstance(instruction.op, Return):
            break
        if not isinstance(instruction.op, Parameter):
            values[instruction] = compute(instruction, [values[operand] for operand in instruction.inputs], known, call)
        if instruction.op.binds:
            pending = check_guards(pending, known)
        if observe:
            observe(instruction, values[instruction], known)
        for operand in set(instruction.inputs):
            unread[operand] -= 1
            if not unread[operand]:
                del values[operand]
    for result in filter(lambda at: at.viewed, module.results):
        check_room(result, known)  # a broadcast takes memory only now
    return [fresh_copy(values[result]) for result in module.results]


def check_guards(guards: Iterable[Guard], sizes: Mapping[str, int]) -> list[Guard]:
    """Checks the guards whose symbols are known, and returns the others."""
    pending = []
    for guard in guards:
        if all(symbol.name in sizes for symbol in guard.symbols):
            guard.check(sizes)
        else:
            pending.append(guard)
    return pending


def compute(instruction: Instruction, operands: Sequence[Any], sizes: dict[str, int], call: Call) -> Any:
    """One instruction's result. Binds in `sizes` the symbols that the instruction gives values to."""
    op = instruction.op if isinstance(instruction.op, ControlOp) else instruction.op.substituted(sizes)
    aliased = instruction.aliased
    if not op.binds and not isinstance(op, Literal | Element):
        check_room(instruction, sizes, copies=int(aliased is None))
    if aliased is None and not isinstance(op, Place):
        writable = (isinstance(operand.op, Buffer) for operand in instruction.inputs)
        operands = [value if open_ else read_only(value) for value, open_ in zip(operands, writable, strict=True)]
    try:
        with np.errstate(all="ignore"):
            result = op.execute(call, *operands) if isinstance(op, ControlOp) else op.evaluate(*operands)
            if type(instruction.shape) is Shape:
                result = np.asarray(result, instruction.dtype)
    except OperandError as error:
        raise FusileError(f"{instruction.describe()}: {error}.{_blame(instruction.inputs[error.operand])}") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:  # what the shape rule let pass
        raise FusileError(f"{instruction.describe()}: it cannot be computed ({error}).") from error
    if op.binds:
        _bind(op.binds, instruction.shape, result, sizes)
    if aliased is None and not isinstance(op, Place):
        _check_result(instruction, result, sizes)
        return _unshared(result, [operand for operand in operands if isinstance(operand, np.ndarray)])
    return result


def check_room(at: Instruction, sizes: Mapping[str, int], copies: int = 1, beside: int = 0) -> int:
    """Refuses a result of which so many copies do not fit beside so many bytes. Returns the bytes of all."""
    try:
        check_memory(needed := beside + copies * bytes_at(at.shape, sizes))
    except FusileError as error:
        writers = (reader for reader in at.readers if isinstance(at.op, Buffer) and reader.origins)
        raise FusileError(f"{next(writers, at).describe()}: {error}.") from None
    return needed


def _check_result(at: Instruction, result: Any, sizes: Mapping[str, int]) -> None:
    """Kernels will read it by the instruction's shape, which for control flow is only declared."""
    if type(at.shape) is Shape and result.shape != tuple(value_of(dim, sizes) for dim in at.dims):
        raise FusileError(f"{at.describe()}: it gave {list(result.shape)}, not {at.shape.substituted(sizes)}.")


def _bind(unknown: Sequence[Dim], shape: Shape, result: Any, sizes: dict[str, int]) -> None:
    """A symbol is a dimension of the result or, if the result is a scalar, its value."""
    scalar = type(shape) is Shape and not shape.rank
    found = {unknown[0]: int(result)} if scalar else dict(paired_dims(shape, result))
    for dim in unknown:
        sizes[dim.name] = size = found[dim]
        if not dim.min <= size <= dim.symbol.bounds[1]:
            raise WrongGuess(f"The size {dim} is {size}, which is out of its range.", {dim.name: size})


def _blame(operand: Instruction) -> str:
    while operand.viewed or isinstance(operand.op, Transfer):
        operand = operand.viewed or operand.inputs[0]
    return f" It comes from the input {operand.op.label!r}." if isinstance(operand.op, Parameter) else ""


def read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def _unshared(result: Any, operands: Sequence[Any]) -> Any:
    """An instruction that declares no alias owns its result, whatever NumPy returned."""
    if isinstance(result, tuple | list):
        return type(result)(_unshared(item, operands) for item in result)
    if isinstance(result, np.ndarray | np.generic) and operands:
        result = np.asarray(result)
        if not result.flags.writeable or any(np.may_share_memory(result, operand) for operand in operands):
            return result.copy()
    return result


def fresh_copy(value: Any) -> Any:
    if type(value) is dict:
        return value.copy()
    if isinstance(value, list | tuple):
        return [fresh_copy(item) for item in value]
    return None if value is None else np.array(value, order="C")


def fold(instruction: Instruction, operands: Sequence[Any]) -> Instruction | None:
    """The instruction as a literal, given the values of its operands; None if it must wait for the run."""
    op = instruction.op
    foldable = op.pure and not isinstance(op, ControlOp) and not isinstance(instruction.shape, CompoundShape)
    if not foldable or {symbol.name for symbol in op.symbols} - {dim.name for dim in op.binds}:
        return None
    try:
        return Literal(compute(instruction, operands, {}, evaluate))()
    except FusileError:
        return None  # it may stand in a branch that is never taken


def evaluate_constant(instruction: Instruction) -> Any:
    """The instruction's value if it depends on literals alone, and otherwise None."""
    needed = ancestors(instruction)
    if not all(at.op.pure and not at.op.symbols and not isinstance(at.op, ControlOp) for at in needed):
        return None
    values: dict[Instruction, Any] = {}
    for at in needed:
        values[at] = compute(at, [values[operand] for operand in at.inputs], {}, evaluate)
    return values[instruction]

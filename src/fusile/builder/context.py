"""What a decomposition may ask beyond its operands: sizes and constants, and the guards that those rest on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fusile.builder.conditions import deciding_symbols, guards_for_value, value_at
from fusile.builder.deduction import deduce_sizes
from fusile.builder.tracking import range_guards
from fusile.builder.value import Value, apply, from_sizes
from fusile.builder.workspace import INTERRUPTIONS, Workspace
from fusile.errors import FusileError
from fusile.ir.builtins import Literal
from fusile.ir.dims import Dim, Expr, Size, is_unwieldy, substitute
from fusile.ir.dtypes import INT32, INT64, Array, DType, is_integer
from fusile.ir.guards import Guard
from fusile.ir.inputs import UnrankedShape
from fusile.ir.module import Instruction, Origin
from fusile.ir.shape import Dims, Shape, TupleShape
from fusile.ops.declared import Declared
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Add, Convert, Sub
from fusile.ops.sizes import Expect, ReadSize, Sizes
from fusile.ops.views import Reshape

_LARGEST = 2**63 - 1
_WIDE = (INT32, INT64)  # arithmetic in a narrower type wraps too often to guess that it does not


@dataclass
class Context:
    """One node of a model, while it is imported."""

    workspace: Workspace
    origin: Origin
    path: str  # tells this node from all others, and is the same in every variant
    _fresh: list[Dim] = field(default_factory=list, kw_only=True)
    _numbered: int = field(default=0, kw_only=True)
    _peeks: int = field(default=0, kw_only=True)

    @property
    def _pinned(self) -> Mapping[str, int]:
        return self.workspace.attempt.pinned

    def emit(self, value: Value) -> Value:
        """Puts `value` into the module now. Needed only where order matters without a flow of data."""
        self.workspace.module.insert(value.instruction, origins=(self.origin,))
        return value

    def assume(self, guard: Guard) -> None:
        """Relies on `guard`. A call that breaks it gets a variant with the guard's symbols fixed, or else an error."""
        if guard.verdict() is False:
            raise FusileError(guard.explain())  # the importer names the node
        self.workspace.module.assume(replace(guard, source=str(self.origin)))

    def guess(self, *guards: Guard) -> bool:
        """Assumes what is only likely, and says whether it did. If not, the caller must do without.

        A guess may make a later node look invalid. Then the model is imported again, and none is made.
        """
        verdicts, attempt = [guard.verdict() for guard in guards], self.workspace.attempt
        if False in verdicts or (None in verdicts and attempt.cautious):
            return False
        attempt.guessed |= None in verdicts
        for guard in guards:
            self.assume(guard)
        return True

    def fresh_size(self) -> Dim:
        """A symbol for a size that depends on data. An operator must list it in `binds`."""
        self._fresh.append(self._symbol(self._numbered))
        self._numbered += 1
        return self._fresh[-1]

    def _symbol(self, number: int, mark: str = "") -> Dim:
        """A variant pins sizes by name. So a size takes up its number even where it is known, and needs no symbol."""
        return Dim(f"{self.path}#{number}{mark}")

    def declare(self, make: Callable[..., Declared], result: Shape, *operands: Value) -> Value:
        """Applies an operator whose result has this shape. Each unnamed dimension of a tensor gets a fresh size."""
        known = len(self._fresh)

        def named(shape: Shape) -> Shape:
            if isinstance(shape, TupleShape):
                return TupleShape(*map(named, shape.parts))
            if isinstance(shape, UnrankedShape):
                raise FusileError("the rank of its result is not known")
            if type(shape) is not Shape:
                return shape
            return Shape(shape.dtype, [self.fresh_size() if dim == Dim() else dim for dim in shape.dims])

        return self.emit(apply(make(result=named(result), found=tuple(self._fresh[known:])), *operands))

    def finish(self, result: Value) -> Value:
        """One of the node's results, as later nodes get it."""
        result = self._abbreviate(self._pin(result))
        if result.sizes is None:
            return self.emit(result)
        for guard in range_guards(result.sizes.flat, result.dtype):
            self.assume(guard)
        return result

    def _pin(self, value: Value) -> Value:
        """`value`, with those of the node's fresh sizes fixed that this variant is specialized for."""
        pinned = {dim.name: self._pinned[dim.name] for dim in self._fresh if dim.name in self._pinned}
        if not pinned or type(value.shape) is not Shape:
            return value
        for dim in self._fresh:
            if dim.name in pinned and dim.symbol in value.shape.symbols:
                self.assume(Guard(dim, "==", pinned[dim.name]))
        return value.reshape(*(substitute(dim, pinned) for dim in value.dims))

    def _abbreviate(self, value: Value) -> Value:
        """`value`, with a symbol of its own for each size whose formula has grown unwieldy."""
        first, self._numbered = self._numbered, self._numbered + len(value.dims)
        if not (long := list(filter(is_unwieldy, value.dims))):
            return value
        named = self.workspace.read_sizes
        for number, dim in enumerate(value.dims, first):
            if dim in long and dim not in named:
                named[dim] = (self._read_length(from_sizes(dim), self._symbol(number)),)
        return value.reshape(*(named[dim][0] if dim in long else dim for dim in value.dims))

    def constant(self, value: Value) -> Array:
        """The contents of `value`. If they can vary, this variant is compiled for those of the present call."""
        if value.data is not None:
            return value.data
        names = deciding_symbols(value.instruction)
        if names and names <= (sizes := self.workspace.input_sizes(self.origin)).keys():
            for guard in guards_for_value(value.instruction, sizes):
                self.assume(guard)
            return value_at(value.instruction, sizes)
        self._peeks += 1
        data, varies = self.workspace.peek(self.emit(value).instruction, (self.origin, self._peeks))
        if varies:
            self.emit(apply(Expect(Literal(data)), value))
        return data

    def sizes(self, value: Value) -> Dims:
        """The integers in `value`. Those that depend on data become symbols, which the run reads."""
        if value.sizes is not None:
            sizes = tuple(value.sizes.flat)
        elif value.data is not None:
            sizes = tuple(map(int, value.data.flat))
        else:
            sizes = self._sizes_in(value.instruction, self._numbered)
        self._numbered += len(sizes)
        return sizes

    def _sizes_in(self, instruction: Instruction, first: int) -> Dims:
        """In `x[i : i + 1]`, the length is a plain 1 only if both ends share a symbol."""
        source, steps = _unshifted(instruction)
        sizes = self._sizes_at_source(source, first)
        for shift, dtype in steps:
            sizes = tuple(_wrapped(size + shift, dtype) for size in sizes)
            if not self.guess(*range_guards(sizes, dtype)):
                return self._sizes_at_source(instruction, first, mark="'")
        return sizes

    def _sizes_at_source(self, instruction: Instruction, first: int, mark: str = "") -> Dims:
        match instruction:
            case Instruction(Literal(data)):
                return tuple(map(int, data.flat))
            case Instruction(Sizes(values)):
                return values
            case Instruction(Concat(0), parts):
                sizes: Dims = ()
                for part in parts:
                    sizes += self._sizes_in(part, first + len(sizes))
                return sizes
        if (key := _computation(instruction)) not in self.workspace.read_sizes:
            self.workspace.read_sizes[key] = self._deduced_or_read(Value(instruction), first, mark)
        return self.workspace.read_sizes[key]

    def _deduced_or_read(self, value: Value, first: int, mark: str) -> Dims:
        count = value.shape.elements
        if not isinstance(count, int):
            count = int(self.constant(from_sizes(count)))
        self.workspace.attempt.imported.add(count)  # each may be read by an instruction of its own
        flat = value.reshape(count).astype(INT64)
        if (deduced := deduce_sizes(flat.instruction)) is None:
            scalars = (flat.slice(0, at, at + 1).reshape() for at in range(count))
            return tuple(self._read(x, self._symbol(number, mark)) for number, x in enumerate(scalars, first))
        sizes, guards = deduced
        for guard in guards:
            self.assume(guard)
        return tuple(sizes.flat)

    def _read(self, scalar: Value, symbol: Dim) -> Size:
        """Guesses that the number is not negative. After a call in which it was, it is a difference of two sizes."""
        attempt, pinned = self.workspace.attempt, self._pinned.get(symbol.name)
        if pinned is None:
            attempt.guessed, signed = True, attempt.cautious
        else:  # -1 is more often a marker than a number, though in a loop the next step may well have another
            signed = pinned < (-1 if self.workspace.outermost else 0)
        if not signed:
            return self._read_length(scalar, symbol)
        above, below = scalar.at_least(0), -scalar.at_most(0).at_least(-_LARGEST)
        return self._read_length(above, Dim(f"{symbol.name}+")) - self._read_length(below, Dim(f"{symbol.name}-"))

    def _read_length(self, scalar: Value, symbol: Dim) -> Size:
        if (pinned := self._pinned.get(symbol.name)) is None:
            self.emit(apply(ReadSize(symbol), scalar))
            return symbol
        self.emit(apply(Expect(Literal(np.array(pinned, INT64))), scalar))
        return pinned

    def closed(self, build: Callable[[str], list[Value]], label: str = "") -> list[Value] | None:
        """The results of a control operator that `build` makes with the given label; None if it must be inlined.

        That is so if ranks differ between branches or steps, if a body is invalid, or if a guess inside one failed.
        """
        label = f"{self.path}/{label}"
        try:
            return None if label in self._pinned else build(label)
        except INTERRUPTIONS:
            raise
        except FusileError:
            return None


def _unshifted(at: Instruction) -> tuple[Instruction, list[tuple[int, DType]]]:
    """Where these integers come from, and the steps since: each adds a constant, and gives a type."""
    steps: list[tuple[int, DType]] = []
    while True:
        match at:
            case Instruction(Reshape(), [x]):
                at = x
                continue
            case Instruction(Convert(), [x]) if at.dtype in _WIDE and is_integer(x.dtype):
                shift = 0
            case Instruction(Add() | Sub() as op, [x, Instruction(Literal(data))]) if _is_one_integer(at):
                shift = data.item() * (1 if isinstance(op, Add) else -1)
            case _:
                return at, steps[::-1]
        steps.append((shift, at.dtype))
        at = x


def _wrapped(size: Size, dtype: DType) -> Size:
    """A number as `dtype` holds it. A formula is left to `range_guards`."""
    half = 1 << 8 * dtype.itemsize - 1
    return size if isinstance(size, Expr) else (size + half) % (2 * half) - half


def _is_one_integer(instruction: Instruction) -> bool:
    return instruction.dtype in _WIDE and instruction.shape.elements == 1


def _computation(instruction: Instruction) -> Hashable:
    """Equal for instructions that compute the same from what is in the module, so that a size is read only once."""
    if instruction.module or not instruction.op.pure:
        return instruction
    return instruction.op, *map(_computation, instruction.inputs)

"""What an importer may ask about the node that it imports, beyond the inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fusile.builder.value import Value, apply, from_sizes
from fusile.errors import FusileError
from fusile.frontends.onnx.conditions import deciding_symbols, guards_for_value, value_at
from fusile.frontends.onnx.deduction import deduce_sizes
from fusile.frontends.onnx.graph import Graph, Node
from fusile.frontends.onnx.limits import OverLimit
from fusile.frontends.onnx.subgraph import Subgraph
from fusile.ir.builtins import Literal
from fusile.ir.dims import Dim, Size, is_unwieldy, substitute
from fusile.ir.dtypes import INT64, Array, is_integer
from fusile.ir.guards import Guard, NeedsExample, WrongGuess
from fusile.ir.inputs import UnrankedShape
from fusile.ir.module import Instruction, Origin
from fusile.ir.shape import Dims, Shape, TupleShape
from fusile.ops.declared import Declared
from fusile.ops.indexing import Concat
from fusile.ops.pointwise import Add, Convert, Sub
from fusile.ops.sizes import Expect, ReadSize, Sizes
from fusile.ops.views import Reshape

if TYPE_CHECKING:
    from fusile.frontends.onnx.importer import Scope

_LARGEST = 2**63 - 1


@dataclass
class Site:
    scope: Scope
    node: Node
    origin: Origin
    path: str  # tells this node from all others, and is the same in every variant
    _fresh: list[Dim] = field(default_factory=list)
    _peeks: int = 0

    @property
    def opset(self) -> int:
        return self.scope.opsets[self.node.domain]

    def wants(self, output: int) -> bool:
        """Whether the node names this one of its outputs."""
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def emit(self, value: Value) -> Value:
        """Puts `value` into the module now. Needed only where order matters without a flow of data."""
        self.scope.module.insert(value.instruction, origins=(self.origin,))
        return value

    def assume(self, guard: Guard) -> None:
        """Relies on `guard`. A call that breaks it gets a variant with the guard's symbols fixed, or else an error."""
        if guard.verdict() is False:
            raise FusileError(guard.explain())  # the importer names the node
        self.scope.module.assume(Guard(guard.left, guard.relation, guard.right, guard.complaint, str(self.origin)))

    def fresh_size(self) -> Dim:
        """A symbol for a size that depends on data. An operator must list it in `binds`."""
        self._fresh.append(Dim(f"{self.path}#{len(self._fresh)}"))
        return self._fresh[-1]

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

    def pin(self, value: Value) -> Value:
        """`value`, with those of the node's fresh sizes fixed that this variant is specialized for."""
        pinned = {dim.name: self.scope.pinned[dim.name] for dim in self._fresh if dim.name in self.scope.pinned}
        if not pinned or type(value.shape) is not Shape:
            return value
        for dim in self._fresh:
            if dim.name in pinned and dim.symbol in value.shape.symbols:
                self.assume(Guard(dim, "==", pinned[dim.name]))
        return value.reshape(*(substitute(dim, pinned) for dim in value.dims))

    def abbreviate(self, value: Value) -> Value:
        """`value`, with a symbol of its own for each size whose formula has grown unwieldy."""
        if not (long := list(filter(is_unwieldy, value.dims))):
            return value
        named = self.scope.read_sizes
        for dim in long:
            if dim not in named:
                named[dim] = (self._read(from_sizes(dim), self.fresh_size()),)
        return value.reshape(*(named[dim][0] if dim in long else dim for dim in value.dims))

    def constant(self, value: Value) -> Array:
        """The contents of `value`. If they can vary, this variant is compiled for those of the present call."""
        if value.data is not None:
            return value.data
        if (names := deciding_symbols(value.instruction)) and names <= (sizes := self.scope.input_sizes(self)).keys():
            for guard in guards_for_value(value.instruction, sizes):
                self.assume(guard)
            return value_at(value.instruction, sizes)
        self._peeks += 1
        question = self.origin, self.node.outputs, self._peeks
        data, varies = self.scope.peek(self.emit(value).instruction, question)
        if varies:
            self.emit(apply(Expect(Literal(data)), value))
        return data

    def sizes(self, value: Value) -> Dims:
        """The integers in `value`. Those that depend on data become symbols, which the run reads."""
        if value.sizes is not None:
            return tuple(value.sizes.flat)
        if value.data is not None:
            return tuple(map(int, value.data.flat))
        return self._sizes_in(value.instruction)

    def _sizes_in(self, instruction: Instruction) -> Dims:
        """In `x[i : i + 1]`, the length is a plain 1 only if both ends share a symbol."""
        source, shift = _unshifted(instruction)
        return tuple(size + shift for size in self._sizes_at_source(source))

    def _sizes_at_source(self, instruction: Instruction) -> Dims:
        match instruction:
            case Instruction(Literal(data)):
                return tuple(map(int, data.flat))
            case Instruction(Sizes(values)):
                return values
            case Instruction(Concat(0), parts):
                return tuple(size for part in parts for size in self._sizes_in(part))
        if (key := _computation(instruction)) not in self.scope.read_sizes:
            self.scope.read_sizes[key] = self._deduced_or_read(Value(instruction))
        return self.scope.read_sizes[key]

    def _deduced_or_read(self, value: Value) -> Dims:
        count = value.shape.elements
        if not isinstance(count, int):
            count = int(self.constant(from_sizes(count)))
        self.scope.imported.add(count)  # each may be read by an instruction of its own
        flat = value.reshape(count).astype(INT64)
        if (deduced := deduce_sizes(flat.instruction)) is None:
            return tuple(self._read(flat.slice(0, at, at + 1).reshape(), self.fresh_size()) for at in range(count))
        sizes, guards = deduced
        for guard in guards:
            self.assume(guard)
        return tuple(sizes.flat)

    def _read(self, scalar: Value, symbol: Dim) -> Size:
        """Guesses that the number is not negative. After a call in which it was, it is a difference of two sizes."""
        pinned = self.scope.pinned.get(symbol.name)
        if pinned is None:
            self.emit(apply(ReadSize(symbol), scalar))
            return symbol
        if pinned >= -1:  # -1 is more often a marker than a number
            self.emit(apply(Expect(Literal(np.array(pinned, INT64))), scalar))
            return pinned
        above, below = scalar.at_least(0), -scalar.at_most(0).at_least(-_LARGEST)
        return self._read(above, Dim(f"{symbol.name}+")) - self._read(below, Dim(f"{symbol.name}-"))

    def subgraph(self, inputs: Sequence[Shape], graph: Graph | None = None, label: str = "") -> Subgraph:
        """Begins a body whose inputs have these shapes. What `graph` reads from outside is captured at once."""
        return self.scope.subgraph(self, inputs, graph, label)

    def inline(self, graph: Graph, inputs: Sequence[Value] = (), label: str = "") -> list[Value]:
        """Imports a graph right here. `label` tells apart several copies of it."""
        if len(inputs) != len(graph.inputs):
            raise FusileError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        return self.scope.inline(self, graph, inputs, label)

    def closed(self, build: Callable[[str], list[Value]], label: str = "") -> list[Value] | None:
        """The results of a control operator that `build` makes with the given label; None if it must be inlined.

        That is so if ranks differ between branches or steps, if a body is invalid, or if a guess inside one failed.
        """
        label = f"{self.path}/{label}"
        try:
            return None if label in self.scope.pinned else build(label)
        except (NeedsExample, WrongGuess, OverLimit):
            raise
        except FusileError:
            return None


def _unshifted(at: Instruction) -> tuple[Instruction, int]:
    """Where these integers come from, and the constant that has been added to them since."""
    shift = 0
    while True:
        match at:
            case Instruction(Reshape(), [x]):
                at = x
            case Instruction(Convert(), [x]) if is_integer(x.dtype):
                at = x
            case Instruction(Add() | Sub() as op, [x, Instruction(Literal(data))]) if _is_one_integer(at):
                at, shift = x, shift + data.item() * (1 if isinstance(op, Add) else -1)
            case _:
                return at, shift


def _is_one_integer(instruction: Instruction) -> bool:
    return is_integer(instruction.dtype) and instruction.shape.elements == 1


def _computation(instruction: Instruction) -> Hashable:
    """Equal for instructions that compute the same from what is in the module, so that a size is read only once."""
    if instruction.module or not instruction.op.pure:
        return instruction
    return instruction.op, *map(_computation, instruction.inputs)

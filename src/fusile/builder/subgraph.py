"""Building the body of a branch or a loop."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fusile.builder.context import Context
from fusile.builder.value import Value, from_sizes
from fusile.errors import FusileError
from fusile.ir.dims import Dim, Symbol, symbols
from fusile.ir.module import Module, copy_of_constant
from fusile.ir.shape import CompoundShape, Shape

MAX_UNROLLED = 256  # steps

Inner = TypeVar("Inner", bound=Context)


def check_unrolled(steps: int) -> None:
    if steps > MAX_UNROLLED:
        raise FusileError(
            f"its steps differ too much to share a body, and there are more than {MAX_UNROLLED} to compile one by one"
        )


@dataclass
class Subgraph(Generic[Inner]):
    """A closed module under construction. Its parameters are the `inputs`, and then one for each of `captures`."""

    site: Inner  # what is emitted or assumed through it goes into the body
    inputs: list[Value] = field(default_factory=list)
    captures: list[Value] = field(default_factory=list)
    _own_symbols: set[Symbol] = field(default_factory=set)

    @property
    def module(self) -> Module:
        return self.site.workspace.module

    def add_input(self, shape: Shape) -> None:
        """An unnamed dimension becomes a symbol that each call of the body binds."""
        named = shape.named_after(f"{self.site.path}:{len(self.inputs)}")
        self._own_symbols |= named.symbols - shape.symbols
        self.inputs.append(self._parameter(named))

    def _parameter(self, shape: Shape) -> Value:
        return Value(self.module.add_parameter(f"p{len(self.module.parameters)}", shape.as_standard()))

    def capture(self, outer: Value) -> Value:
        """`outer`, as the body sees it. Constants move in, so that the body's kernels can pack their weights."""
        if outer.symbolic is not None:
            return from_sizes(outer.symbolic, outer.dtype)
        if clone := copy_of_constant(outer.instruction):
            return Value(clone)
        self.captures.append(outer)
        return self._parameter(outer.shape)

    def finish(self, results: Iterable[Value]) -> list[Shape]:
        """Returns the results' shapes as seen from outside: unnamed where a size is known only within the body."""
        self.site.workspace.finish([self.site.emit(result) for result in results])
        own = self._own_symbols | {dim.symbol for at in self.module for dim in at.op.binds}

        def from_outside(shape: Shape) -> Shape:
            if isinstance(shape, CompoundShape):
                return type(shape)(*map(from_outside, shape.parts))
            return type(shape)(shape.dtype, [Dim() if symbols(dim) & own else dim for dim in shape.dims])

        return [from_outside(result.shape) for result in self.module.results]

"""Several operators that one kernel computes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate
from fusile.ir.guards import Guard
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction, Module, ancestors
from fusile.ir.op import Op
from fusile.ir.shape import Order, Shape, TupleShape, leading_order
from fusile.ops.matmul import Anchor
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce


def body_guards(body: Module, inputs: Sequence[Shape]) -> Iterator[Guard]:
    """A kernel takes its sizes from the body, so the operands must have those."""
    wanted = [parameter.shape for parameter in body.parameters.values()]
    if [(x.dtype, x.rank) for x in inputs] != [(x.dtype, x.rank) for x in wanted]:
        raise FusileError(f"its body takes {wanted}, not {list(inputs)}")
    for given, shape in zip(inputs, wanted, strict=True):
        yield from (Guard(a, "==", b) for a, b in zip(given.dims, shape.dims, strict=True) if a != b)


def body_shape(body: Module, order: Order) -> Shape:
    shapes = [Shape.in_order(at.dtype, at.dims, order) for at in body.results]
    return shapes[0] if len(shapes) == 1 else TupleShape(*shapes)


def evaluate_body(body: Module, inputs: Sequence[Array]) -> Any:
    results = evaluate(body, inputs)
    return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class Fused(Op, name="fused"):
    """An anchor and its pointwise epilogue, or pointwise operators and reductions. The latter may have several
    results, of equal dimensions, and on the CPU may begin with lookups in tables.

    A result's axes lie in `order`. Without one it follows its operands, as a pointwise operator does.
    """

    body: Module
    order: Order | None = None

    @staticmethod
    def of(op: Op, operands: Iterable[Shape]) -> "Fused":
        """A body of one operator, which the kernels for fused ones can then write."""
        body = Module()
        body.add_instruction(op, *(body.add_parameter(f"p{index}", shape) for index, shape in enumerate(operands)))
        return Fused(body)

    @cached_property
    def anchor(self) -> Instruction | None:
        return next((instruction for instruction in self.body if isinstance(instruction.op, Anchor)), None)

    @property
    def result_count(self) -> int:
        return len(self.body.results)

    def infer(self, *inputs: Shape) -> Shape:
        first, *others = self.body.results
        if others and (self.anchor or any(at.dims != first.dims for at in others)):
            raise FusileError("only a body without an anchor may have several results, and they need equal dimensions")
        return body_shape(self.body, leading_order(first.dims, inputs) if self.order is None else self.order)

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        return body_guards(self.body, inputs)

    def evaluate(self, *inputs: Array) -> Any:
        return evaluate_body(self.body, inputs)

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return sum(at.op.flops(at.shape, *at.input_shapes) for at in self.body)

    def accepts(self, *inputs: Shape) -> bool:
        shapes = dict(zip(self.body.parameters.values(), inputs, strict=True))
        return not self.anchor or self.anchor.op.accepts(*(shapes[x] for x in self.anchor.inputs))

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        """A kernel finishes a row's reductions before it stores any of that row, but for the early results."""
        read_late = self._read_after_early_results() if self.early_results else set()
        for index, parameter in enumerate(self.body.parameters.values()):
            if parameter not in read_late and all(isinstance(at.op, Pointwise | Reduce) for at in parameter.readers):
                yield index

    @cached_property
    def reductions(self) -> list[Instruction]:
        return [at for at in self.body if isinstance(at.op, Reduce)]

    @cached_property
    def early_results(self) -> list[Instruction]:
        """Those that the first reduction reads, as a norm does its residual sum. Its loop may store them."""
        steps = ancestors(self.reductions[0].inputs[0]) if self.reductions else []
        return [at for at in self.body.results if at in steps and at.dims == self.reductions[0].inputs[0].dims]

    def _read_after_early_results(self) -> set[Instruction]:
        done = {*self.early_results, self.reductions[0]}
        return set(ancestors(self.body.seal(), stop=done.__contains__))

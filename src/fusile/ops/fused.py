"""Several operators that one kernel computes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fusile.errors import FusileError
from fusile.ir.dims import Size
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate
from fusile.ir.guards import Guard
from fusile.ir.lazy import cached_property
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Order, Shape, leading_order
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


@dataclass(frozen=True)
class Fused(Op, name="fused"):
    """A body with one result: an anchor and its pointwise epilogue, or pointwise operators and reductions.

    The result's axes lie in `order`. Without one it follows its operands, as a pointwise operator does.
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

    def infer(self, *inputs: Shape) -> Shape:
        result = self.body.results[0]
        order = leading_order(result.dims, inputs) if self.order is None else self.order
        return Shape.in_order(result.dtype, result.dims, order)

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        return body_guards(self.body, inputs)

    def evaluate(self, *inputs: Array) -> Array:
        result: Array = evaluate(self.body, inputs)[0]
        return result

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return sum(at.op.flops(at.shape, *at.input_shapes) for at in self.body)

    def accepts(self, *inputs: Shape) -> bool:
        shapes = dict(zip(self.body.parameters.values(), inputs, strict=True))
        return not self.anchor or self.anchor.op.accepts(*(shapes[x] for x in self.anchor.inputs))

    def overwritable(self, *inputs: Shape) -> Iterable[int]:
        """A kernel finishes a row's reductions before it stores any of that row."""
        for index, parameter in enumerate(self.body.parameters.values()):
            if all(isinstance(reader.op, Pointwise | Reduce) for reader in parameter.readers):
                yield index

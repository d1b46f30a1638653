"""The operator that `fuse_attention` makes."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusile.ir.dims import Size
from fusile.ir.dtypes import Array
from fusile.ir.evaluate import evaluate
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Order, Shape
from fusile.ops.fused import body_guards


@dataclass(frozen=True)
class Attention(Op, name="strip_attention"):
    """A body of three stages, which runs on one strip of rows at a time."""

    body: Module
    order: Order

    @property
    def stages(self) -> list[Instruction]:
        return [at for at in self.body if at.inputs and at.readers]

    def infer(self, *inputs: Shape) -> Shape:
        return Shape.in_order(self.body.results[0].dtype, self.body.results[0].dims, self.order)

    def requires(self, *inputs: Shape) -> Iterator[Guard]:
        return body_guards(self.body, inputs)

    def evaluate(self, *inputs: Array) -> Array:
        result: Array = evaluate(self.body, inputs)[0]
        return result

    def flops(self, result: Shape, *inputs: Shape) -> Size:
        return sum(at.op.flops(at.shape, *at.input_shapes) for at in self.stages)

    def accepts(self, *inputs: Shape) -> bool:
        shapes = dict(zip(self.body.parameters.values(), inputs, strict=True))
        return all(at.op.accepts(*(shapes.get(x, x.shape) for x in at.inputs)) for at in self.stages)

"""Operators whose kernels run those of several stages in turn, on parts that stay in cache."""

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
class Staged(Op):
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


@dataclass(frozen=True)
class StripAttention(Staged, name="strip_attention"):
    """A product, a chain that reduces along rows, and another product, on one strip of rows at a time."""


@dataclass(frozen=True)
class Banded(Staged, name="banded_convolutions"):
    """A depthwise convolution, with a plain one before it, a pointwise one after it, or both, a line at a time.

    An image is cut into so many `bands` of lines.
    """

    bands: Size

"""The base of operators whose result's shape does not follow from their operands' shapes."""

from dataclasses import dataclass

from fusile.ir.dims import Dim
from fusile.ir.op import Op
from fusile.ir.shape import Shape


@dataclass(frozen=True, kw_only=True)
class Declared(Op):
    """The shape is an attribute. The dimensions in `found` take their values from the result."""

    result: Shape
    found: tuple[Dim, ...] = ()

    def infer(self, *inputs: Shape) -> Shape:
        return self.result

    @property
    def binds(self) -> tuple[Dim, ...]:
        return self.found

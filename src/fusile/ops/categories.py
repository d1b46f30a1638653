"""Refusing a value that is none of a model's categories."""

from dataclasses import dataclass

from fusile.errors import FusileError, OperandError
from fusile.ir.dtypes import INT64, Array
from fusile.ir.op import Op
from fusile.ir.shape import Shape


@dataclass(frozen=True)
class KnownCategory(Op, name="known_category"):
    """`known_category(places, x)` is `places`, which are those of `x` among `count` categories, if all were found."""

    count: int

    def infer(self, places: Shape, x: Shape) -> Shape:
        if (places.dtype, places.dims) != (INT64, x.dims):
            raise FusileError(f"it takes an int64 for each element of {x}, not {places}")
        return places.as_standard()

    def evaluate(self, places: Array, x: Array) -> Array:
        if unknown := x[places >= self.count].tolist():
            raise OperandError(f"{unknown[0]!r} is not one of its {self.count} categories", 1)
        return places

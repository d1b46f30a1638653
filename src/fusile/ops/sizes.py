"""Operators between the world of sizes and that of tensors."""

from dataclasses import dataclass

import numpy as np

from fusile.errors import FusileError
from fusile.ir.builtins import Literal
from fusile.ir.dims import Dim
from fusile.ir.dtypes import INT64, Array, is_integer
from fusile.ir.guards import WrongGuess
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Shape


@dataclass(frozen=True)
class Sizes(Op, name="sizes"):
    """Symbolic sizes as a vector of int64."""

    values: Dims

    def infer(self) -> Shape:
        return Shape(INT64, [len(self.values)])

    def evaluate(self) -> Array:
        return np.array(self.values, INT64)


class Inspection(Op):
    """The launcher looks at a value between kernels. Nothing is computed."""

    pure = False

    @property
    def essential(self) -> bool:
        return True


@dataclass(frozen=True)
class ReadSize(Inspection, name="read_size"):
    """Gives `symbol` the value of an integer scalar, for all that follows."""

    symbol: Dim

    def infer(self, x: Shape) -> Shape:
        if x.rank or not is_integer(x.dtype):
            raise FusileError(f"a size is an integer scalar, not {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.symbol,)


@dataclass(frozen=True)
class Expect(Inspection, name="expect"):
    """Checks that a value which decided a rank or an axis is still what the program was compiled for."""

    expected: Literal

    def infer(self, x: Shape) -> Shape:
        return x

    def evaluate(self, x: Array) -> Array:
        if Literal(x) != self.expected:
            raise WrongGuess(f"The program was compiled for the value {self.expected.data.tolist()}, not {x.tolist()}.")
        return x

"""The operators that give a module its structure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Size, static
from fusile.ir.dtypes import STRING, Array, as_dtype
from fusile.ir.op import Op
from fusile.ir.shape import Shape, TupleShape

POISON = 0xFF  # as a float it is a NaN, so a read of unwritten memory shows


@dataclass(frozen=True)
class Parameter(Op, name="parameter"):
    """A value that the caller supplies. Only a donated one may be overwritten."""

    label: str
    shape: Shape
    donated: bool = False
    pure = False

    def infer(self) -> Shape:
        return self.shape

    @property
    def essential(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Literal(Op, name="literal"):
    """A constant tensor. Two are equal if their bits are, so NaN equals NaN and 0.0 differs from -0.0."""

    data: Array

    def __post_init__(self) -> None:
        data = np.asarray(self.data)
        data = data.astype(as_dtype(data.dtype), copy=False).view()
        data.flags.writeable = False
        vars(self).update(data=data)

    def infer(self) -> Shape:
        return Shape.of(self.data)

    def evaluate(self) -> Array:
        return self.data

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Literal) or self.infer() != other.infer():
            return False
        bits = self.data.dtype if self.data.dtype == STRING else f"V{self.data.itemsize}"
        return self.data is other.data or np.array_equal(self.data.view(bits), other.data.view(bits))

    def __hash__(self) -> int:
        sample = self.data.flat[:: self.data.size // 16 + 1]
        return hash((self.data.shape, str(sample.tolist()) if sample.dtype == STRING else sample.tobytes()))


@dataclass(frozen=True)
class Buffer(Op):
    """Memory with undefined contents, for the one instruction that writes it."""

    shape: Shape
    pure = False

    def infer(self, *inputs: Shape) -> Shape:
        strides = (stride for stride in self.shape.strides if isinstance(stride, int))
        if not self.shape.is_numeric or any(stride < 0 for stride in strides):
            raise FusileError(f"a buffer holds numbers and has no negative stride, unlike {self.shape}")
        return self.shape

    def evaluate(self, *inputs: Any) -> Array:
        return self.shape.view(np.full(static(self.shape.bytes), POISON, np.uint8))


@dataclass(frozen=True)
class Allocate(Buffer, name="allocate"):
    space: str = "host"


@dataclass(frozen=True)
class OutputParameter(Buffer, name="output_parameter"):
    """A buffer that the launcher supplies anew for each call, and that the caller keeps."""


@dataclass(frozen=True)
class Place(Buffer, name="place"):
    """A buffer that begins `start` bytes into its operand, an arena."""

    start: Size = 0

    def evaluate(self, *inputs: Any) -> Array:
        return self.shape.view(inputs[0], static(self.start))


@dataclass(frozen=True)
class Element(Op, name="element"):
    """One result of an operator that has several."""

    index: int

    def infer(self, results: Shape) -> Shape:
        if not isinstance(results, TupleShape) or not 0 <= self.index < len(results.parts):
            raise FusileError(f"{results} has no element {self.index}")
        return results.parts[self.index]

    def evaluate(self, results: tuple[Any, ...]) -> Any:
        return results[self.index]


@dataclass(frozen=True)
class Return(Op, name="return"):
    """The end of a module. Results reach the caller in standard layout."""

    pure = False

    def infer(self, *results: Shape) -> Shape:
        return TupleShape(*results)

    def accepts(self, *results: Shape) -> bool:
        return all(result.standard for result in results)

    @property
    def essential(self) -> bool:
        return True

"""What shared code may do with a target's values in registers."""

from typing import Protocol, Self, TypeVar

from fusile.ir.dtypes import DType


class Register(Protocol):
    """A plain number takes the type of the value beside it."""

    @property
    def dtype(self) -> DType: ...

    def __add__(self, other: Self | float, /) -> Self: ...
    def __sub__(self, other: Self | float, /) -> Self: ...
    def __lt__(self, other: Self | float, /) -> Self: ...
    def is_nan(self) -> Self: ...
    def select(self, chosen: Self | float, otherwise: Self | float, /) -> Self: ...


V = TypeVar("V", bound=Register)

"""Conditions on sizes that a program relies on, and that each call checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from fusile.errors import FusileError
from fusile.ir.dims import Size, Symbol, at_most, substitute, symbols, value_of


@dataclass(frozen=True)
class Guard:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    complaint: str = field(default="the sizes {} and {} do not fit each other", compare=False)
    source: str = field(default="", compare=False)
    broadcasts: bool = field(default=False, compare=False)  # a side that turns out to be 1 will do, in a variant

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.left, self.right)

    def verdict(self) -> bool | None:
        """Whether the guard holds for all sizes or for none; None if that depends on the call."""
        if self.left == self.right or (self.relation == "<=" and at_most(self.left, self.right)):
            return True
        if at_most(self.right + 1, self.left) or (self.relation == "==" and at_most(self.left + 1, self.right)):
            sides = (Guard(side, "==", 1) for side in (self.left, self.right) if self.broadcasts and symbols(side))
            return None if any(side.verdict() is None for side in sides) else False
        return None

    def substituted(self, values: Mapping[str, Size]) -> "Guard":
        return replace(self, left=substitute(self.left, values), right=substitute(self.right, values))

    def explain(self) -> str:
        complaint = self.complaint.format(self.left, self.right)
        return f"{self.source}: {complaint}." if self.source else f"{complaint}."

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = value_of(self.left, sizes), value_of(self.right, sizes)
        return left == right if self.relation == "==" else left <= right

    def check(self, sizes: Mapping[str, int]) -> None:
        if not self.holds(sizes):
            suspects = {symbol.name: sizes[symbol.name] for symbol in self.symbols}
            raise WrongGuess(self.substituted(sizes).explain(), suspects)


class WrongGuess(FusileError):
    """A call broke what the program was compiled for. A variant with the `suspects` fixed may serve it."""

    def __init__(self, message: str, suspects: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.suspects = dict(suspects or {})


class NeedsExample(FusileError):
    """The model cannot be compiled until a call shows the rank or the value of an input."""

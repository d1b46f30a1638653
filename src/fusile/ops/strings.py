"""Operators on tensors of strings."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import FLOAT32, INT64, STRING, Array, is_integer
from fusile.ir.guards import Guard
from fusile.ir.lazy import cached_property
from fusile.ir.op import Op
from fusile.ir.shape import Shape, TupleShape, broadcast_dims, broadcast_guards

_CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "upper": str.upper}


def check_strings(*inputs: Shape) -> None:
    for shape in inputs:
        if type(shape) is not Shape or shape.dtype != STRING:
            raise FusileError(f"it takes strings, not {shape}")


def padded_rows(rows: list[list[str]], padding: str, dims: tuple[int, ...]) -> Array:
    """A tensor with one of `rows` along its last axis for each index of `dims`."""
    most = max(map(len, rows), default=0)
    return np.array([row + [padding] * (most - len(row)) for row in rows], STRING).reshape(*dims, most)


def _each(function: Callable[..., Any], *inputs: Array) -> Any:
    return np.frompyfunc(function, len(inputs), 1)(*inputs)


class JoinStrings(Op, name="join_strings"):
    def infer(self, a: Shape, b: Shape) -> Shape:
        check_strings(a, b)
        return Shape(STRING, broadcast_dims(a.dims, b.dims))

    def requires(self, a: Shape, b: Shape) -> Iterator[Guard]:
        return broadcast_guards(broadcast_dims(a.dims, b.dims), a.dims, b.dims)

    def evaluate(self, a: Array, b: Array) -> Any:
        return a + b


@dataclass(frozen=True)
class ChangeCase(Op, name="change_case"):
    case: str  # "lower" or "upper"

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        if self.case not in _CASES:
            raise FusileError(f"the case is one of {list(_CASES)}, not {self.case!r}")
        return x.as_standard()

    def evaluate(self, x: Array) -> Any:
        return _each(_CASES[self.case], x)


@dataclass(frozen=True)
class DropWords(Op, name="drop_words"):
    """The strings that are not among `words`, as a vector of length `kept`. If none is left, one empty string."""

    words: tuple[str, ...]
    case_sensitive: bool
    kept: Dim

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        return Shape(STRING, [self.kept])

    def evaluate(self, x: Array) -> Array:
        key = str if self.case_sensitive else str.lower
        dropped = set(map(key, self.words))
        return np.array([word for word in x.flat if key(word) not in dropped] or [""], STRING)

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.kept,)


@dataclass(frozen=True)
class SplitStrings(Op, name="split_strings"):
    """The pieces of each string along a new last axis, padded with empty ones to the `most`; and their numbers."""

    most: Dim
    delimiter: str = ""  # by default, any run of white space
    splits: int = -1  # by default, as many as there are

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        return TupleShape(Shape(STRING, [*x.dims, self.most]), Shape(INT64, x.dims))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        texts = x.flat if self.delimiter else (text.strip() for text in x.flat)
        pieces = [text.split(self.delimiter or None, self.splits) for text in texts]
        return padded_rows(pieces, "", x.shape), np.array(list(map(len, pieces)), INT64).reshape(x.shape)

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.most,)


@dataclass(frozen=True)
class FindStrings(Op, name="find_strings"):
    """Each string's first place among `words`, or else their number."""

    words: tuple[str, ...]

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        return Shape(INT64, x.dims)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {word: place for place, word in reversed(list(enumerate(self.words)))}

    def evaluate(self, x: Array) -> Array:
        return np.fromiter(map(self._places.get, x.flat, repeat(len(self.words))), INT64).reshape(x.shape)


@dataclass(frozen=True)
class CountNgrams(Op, name="count_ngrams"):
    """How often each of `ngrams` occurs along the last axis, with up to `skips` items evenly between its own.

    The items are strings or integers. The count of `ngrams[i]` goes to place `columns[i]` of `width`.
    """

    ngrams: tuple[tuple[str | int, ...], ...]
    columns: tuple[int, ...]
    width: int
    skips: int = 0

    def infer(self, x: Shape) -> Shape:
        if not x.rank or not (x.dtype == STRING or is_integer(x.dtype)):
            raise FusileError(f"it takes rows of strings or integers, not {x}")
        if not all(0 <= column < self.width for column in self.columns):
            raise FusileError(f"an n-gram's place must be from 0 to {self.width - 1}")
        return Shape(FLOAT32, [*x.dims[:-1], self.width])

    @cached_property
    def _columns_by_length(self) -> dict[int, dict[tuple[str | int, ...], int]]:
        found: dict[int, dict[tuple[str | int, ...], int]] = defaultdict(dict)
        for ngram, column in zip(self.ngrams, self.columns, strict=True):
            found[len(ngram)][ngram] = column
        return found

    def evaluate(self, x: Array) -> Array:
        counts = np.zeros((*x.shape[:-1], self.width), FLOAT32)
        for row in np.ndindex(x.shape[:-1]):
            items = x[row].tolist()
            for length, columns in self._columns_by_length.items():
                for step in range(1, 2 if length == 1 else min(self.skips + 2, len(items))):
                    for ngram in zip(*(items[place * step :] for place in range(length)), strict=False):
                        if ngram in columns:
                            counts[(*row, columns[ngram])] += 1
        return counts

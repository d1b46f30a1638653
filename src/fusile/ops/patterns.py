"""Operators that match strings against regular expressions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import re2

from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import BOOL, STRING, Array
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.strings import check_strings, padded_rows

_MARKS = "\x02", "\x03"  # the start and the end of text


def _compiled(pattern: str, longest: bool = False) -> Any:
    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise FusileError(f"its pattern is malformed: {error.args[0].decode(errors='replace')}") from None


@dataclass(frozen=True)
class FullMatch(Op, name="full_match"):
    pattern: str
    in_re2: bool = False  # or else in Python's syntax

    def _expression(self) -> Any:
        try:
            return _compiled(self.pattern) if self.in_re2 else re.compile(self.pattern)
        except re.error as error:
            raise FusileError(f"its pattern is malformed: {error.msg}") from None

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        self._expression()
        return Shape(BOOL, x.dims)

    def evaluate(self, x: Array) -> Array:
        match = self._expression().fullmatch
        return np.array([match(text) is not None for text in x.flat], BOOL).reshape(x.shape)


@dataclass(frozen=True)
class Tokenize(Op, name="tokenize"):
    """The tokens of each string along a new last axis, padded to the `most`. Patterns are RE2's, and match greedily.

    Each of the `separators` in turn cuts the text. If there is a `token`, its matches in the pieces are the tokens.
    """

    most: Dim
    separators: tuple[str, ...] = ()
    token: str = ""
    shortest: int = 1  # characters; shorter tokens are dropped
    marked: bool = False  # if any string has tokens, those of each stand between the characters 2 and 3
    padding: str = ""

    def infer(self, x: Shape) -> Shape:
        check_strings(x)
        if self.shortest < 1:
            raise FusileError(f"a token has at least one character, not {self.shortest}")
        for pattern in (*self.separators, self.token):
            _compiled(pattern, longest=True)
        return Shape(STRING, [*x.dims, self.most])

    def evaluate(self, x: Array) -> Array:
        rows = [[text] for text in x.flat]
        for pattern, cut in [*((each, self._between) for each in self.separators), (self.token, self._matches)]:
            if pattern:
                expression = _compiled(pattern, longest=True)
                rows = [[piece for text in row for piece in cut(expression, text)] for row in rows]
        if self.marked and any(rows):
            rows = [[_MARKS[0], *row, _MARKS[1]] for row in rows]
        return padded_rows(rows, self.padding, x.shape)

    def _between(self, separator: Any, text: str) -> Iterator[str]:
        return (piece for piece in separator.split(text) if len(piece) >= self.shortest)

    def _matches(self, token: Any, text: str) -> Iterator[str]:
        """A longer match may begin inside one that is too short."""
        start = 0
        while start < len(text):
            resume, start = start, len(text)
            for match in token.finditer(text, resume):
                if len(found := match[0]) >= self.shortest:
                    yield found
                elif len(found) > 1:
                    start = match.start() + 1
                    break

    @property
    def binds(self) -> tuple[Dim, ...]:
        return (self.most,)

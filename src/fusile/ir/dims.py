"""Symbolic sizes: integer polynomials over symbols, floor division, minimum and maximum.

Arithmetic returns a normal form, so `==` on sizes means "provably equal", and a constant result is a plain int.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal, TypeAlias

from fusile.errors import FusileError
from fusile.ir.lazy import cached_property

Bounds = tuple[float, float]
Monomial: TypeAlias = "tuple[Symbol | Call, ...]"

_TYPICAL_SIZE = 64
_UNWIELDY = 48  # symbols in a formula; real models stay under a third of this
_MAX_LENGTH = 50_000
_PROOF_DEPTH = 3
_PROOF_TERMS = 6  # a proof about a longer polynomial is slow, and seldom succeeds


@dataclass(frozen=True)
class Symbol:
    name: str
    min: int = 0
    max: int | None = None
    optimals: tuple[int, ...] = ()
    length: ClassVar[int] = 1

    @cached_property
    def key(self) -> str:
        return repr(self)

    @property
    def bounds(self) -> Bounds:
        return self.min, math.inf if self.max is None else self.max

    @property
    def typical(self) -> int:
        return max(self.optimals) if self.optimals else int(min(max(_TYPICAL_SIZE, self.min), self.bounds[1]))


@dataclass(frozen=True)
class Call:
    """What a polynomial cannot express. Floor division by zero gives zero."""

    function: Literal["//", "min", "max"]
    arguments: tuple[Size, ...]

    @cached_property
    def key(self) -> str:
        return f"{self.function}({','.join(map(_key, self.arguments))})"

    @cached_property
    def length(self) -> int:
        return sum(map(_length, self.arguments))

    @cached_property
    def bounds(self) -> Bounds:
        lows, highs = zip(*map(bounds, self.arguments), strict=True)
        if self.function != "//":
            pick = min if self.function == "min" else max
            return pick(lows), pick(highs)
        if isinstance(divisor := self.arguments[1], int):
            low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
            return low, high
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)


class Expr:
    """A size that is not a constant. Build one by arithmetic on `Dim`s."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.length: int = sum(atom.length for atoms, _ in terms for atom in atoms)
        """How many symbols it takes to write this out."""
        _check_length(self.length)
        self.key: str = "+".join("*".join([str(factor), *(atom.key for atom in atoms)]) for atoms, factor in terms)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        inner = (symbols(*atom.arguments) for atom in atoms if isinstance(atom, Call))
        return frozenset(atom for atom in atoms if isinstance(atom, Symbol)).union(*inner)

    @cached_property
    def bounds(self) -> Bounds:
        low = high = 0.0
        for monomial, factor in self.terms:
            ends: list[float] = [factor]
            for atom in monomial:
                products = [a and b and a * b for a in ends for b in atom.bounds]  # zero times infinity is zero
                ends = [min(products), max(products)]
            low, high = low + ends[0], high + ends[-1]
        return low, high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return format_size(self, lambda symbol: symbol.name or "?")


class Dim(Expr):
    """A dimension that may take any size from `min` to `max`.

    Equal names are equal sizes. An unnamed dimension is independent of all others, wherever it stands.
    """

    def __init__(
        self, name: str | None = None, *, min: int = 0, max: int | None = None, optimals: Iterable[int] = ()
    ) -> None:
        self.name, self.min, self.max, self.optimals = name or "", min, max, tuple(optimals)
        if not isinstance(name, str | None) or not all(isinstance(n, int) for n in (min, max or 0, *self.optimals)):
            raise FusileError("A Dim takes a name, and integers for min, max and optimals.")
        self.symbol = Symbol(self.name, min, max, self.optimals)
        low, high = self.symbol.bounds
        if not 0 <= low <= high or not all(low <= size <= high for size in self.optimals):
            raise FusileError(f"A Dim needs 0 <= min <= optimals <= max, not {min}, {list(self.optimals)} and {max}.")
        super().__init__((((self.symbol,), 1),))

    def renamed(self, name: str) -> Dim:
        return Dim(name, min=self.min, max=self.max, optimals=self.optimals)


Size: TypeAlias = int | Expr


def static(size: Size) -> int:
    """`size` where it is known to be a number, as it is when an operator is evaluated."""
    assert not isinstance(size, Expr)
    return size


def all_static(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(static, sizes))


def _length(size: Size) -> int:
    return size.length if isinstance(size, Expr) else 0


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise FusileError(f"the formula for a size has more than {_MAX_LENGTH:,} symbols")


def is_unwieldy(size: Size) -> bool:
    """Each slice of a slice can double a formula, so one that is this long should get a name."""
    return _length(size) > _UNWIELDY


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), int(size)),) if size else ()


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of the terms in normal form: highest degree first."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((Symbol(name, low, high, optimals),), 1)]:
            return Dim(name, min=low, max=high, optimals=optimals)
    return Expr(tuple(kept))


@lru_cache(maxsize=4096)
def _sum(a: Size, b: Size) -> Size:
    return polynomial([*terms_of(a), *terms_of(b)])


@lru_cache(maxsize=4096)
def _product(a: Size, b: Size) -> Size:
    _check_length(_length(a) * len(terms_of(b)) + _length(b) * len(terms_of(a)))
    return polynomial(
        (tuple(sorted(left + right, key=lambda atom: atom.key)), x * y)
        for left, x in terms_of(a)
        for right, y in terms_of(b)
    )


def _call(function: Literal["//", "min", "max"], *arguments: Size) -> Size:
    call = Call(function, arguments)
    low, high = call.bounds
    return int(low) if low == high else Expr((((call,), 1),))


def _as_call(size: Size) -> Call | None:
    match terms_of(size):
        case [((Call() as call,), 1)]:
            return call
    return None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if it is a polynomial, by long division."""
    if b == 0:
        return None
    (leading, divisor), quotient = terms_of(b)[0], list[tuple[Monomial, int]]()
    while a != 0:
        monomial, factor = terms_of(a)[0]
        if factor % divisor or Counter(leading) - Counter(monomial):
            return None
        quotient.append((tuple((Counter(monomial) - Counter(leading)).elements()), factor // divisor))
        a = a - polynomial(quotient[-1:]) * b
    return polynomial(quotient)


@lru_cache(maxsize=4096, typed=True)
def floor_divide(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        return _call("//", a, b) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
    whole = polynomial((monomial, factor // b) for monomial, factor in a.terms if not monomial or factor % b == 0)
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for monomial, factor in rest.terms if monomial))
    rest, b = polynomial((monomial, factor // common) for monomial, factor in rest.terms), b // common
    constant = dict(terms_of(rest)).get((), 0)
    match _as_call(rest - constant):
        case Call("//", (inner, int(divisor))):
            return whole + floor_divide(inner + constant * divisor, divisor * b)
    return whole + _call("//", rest, b)


def ceil_divide(a: Size, b: Size) -> Size:
    return floor_divide(a + b - 1, b)


def _extreme(function: Literal["min", "max"], sizes: Iterable[Size]) -> Size:
    def beats(a: Size, b: Size) -> bool:
        return at_most(a, b) if function == "min" else at_most(b, a)

    kept: list[Size] = []
    for size in sizes:
        call = _as_call(size)
        for candidate in call.arguments if call and call.function == function else [size]:
            if not any(beats(other, candidate) for other in kept):
                kept = [*(other for other in kept if not beats(candidate, other)), candidate]
    return kept[0] if len(kept) == 1 else _call(function, *sorted(kept, key=_key))


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` provably holds. False means "not known"."""
    return bounds(a)[1] <= bounds(b)[0] or _nonnegative(b - a, _PROOF_DEPTH)


@lru_cache(maxsize=4096)
def _nonnegative(size: Size, depth: int) -> bool:
    low, high = bounds(size)
    if low >= 0 or high < 0 or not depth or len(terms_of(size)) > _PROOF_TERMS:
        return low >= 0
    for monomial, factor in terms_of(size):
        match monomial:
            case (Call("//", (numerator, int(divisor))),):
                rest = size - polynomial([(monomial, factor)])
                slack = divisor - 1 if factor > 0 else 0
                # An integer that is above -1 is not negative.
                return _nonnegative(rest * divisor + factor * (numerator - slack) + divisor - 1, depth - 1)
            case (Call("min" | "max" as function, arguments),):
                rest = size - polynomial([(monomial, factor)])
                quantifier = all if (function == "min") == (factor > 0) else any
                return quantifier(_nonnegative(rest + factor * case, depth - 1) for case in arguments)
    return False


def symbols(*sizes: Size) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the symbols that `values` names replaced."""
    if not isinstance(size, Expr):
        return size
    total: Size = 0
    for monomial, factor in size.terms:
        term: Size = factor
        for atom in monomial:
            if isinstance(atom, Call):
                arguments = [substitute(argument, values) for argument in atom.arguments]
                term *= floor_divide(*arguments) if atom.function == "//" else _extreme(atom.function, arguments)
            else:
                term *= values[atom.name] if atom.name in values else polynomial([((atom,), 1)])
        total += term
    return total


def value_of(size: Size, values: Mapping[str, int]) -> int:
    """`size` when all of its symbols are known."""
    if not isinstance(size, Expr):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom.name]
                continue
            arguments = [value_of(argument, values) for argument in atom.arguments]
            if atom.function == "//":
                term *= arguments[1] and arguments[0] // arguments[1]
            else:
                term *= min(arguments) if atom.function == "min" else max(arguments)
        total += term
    return total


def typical(size: Size) -> int:
    """A likely value, for choices that affect speed alone. Never a proof."""
    return value_of(size, {symbol.name: symbol.typical for symbol in symbols(size)})


def format_size(size: Size, name: Callable[[Symbol], str]) -> str:
    """`size` as a Python expression."""

    def grouped(operand: Size) -> str:
        return format_size(operand, name) if isinstance(operand, int | Dim) else f"({format_size(operand, name)})"

    def atom_text(atom: Symbol | Call) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        if atom.function == "//":
            return f"({' // '.join(map(grouped, atom.arguments))})"
        return f"{atom.function}({', '.join(format_size(argument, name) for argument in atom.arguments)})"

    text = ""
    for monomial, factor in terms_of(size):
        factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [atom_text(atom) for atom in monomial]
        text += (" - " if factor < 0 else " + ") + " * ".join(factors)
    return ("-" + text[3:] if text.startswith(" - ") else text[3:]) or "0"

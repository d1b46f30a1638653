"""Formulas of sizes as machine code. Sums saturate, so that a slice may end at the largest int64."""

from collections.abc import Callable
from functools import reduce

from fusile.ir.dims import Call, Size, Symbol, bounds, terms_of
from fusile.ir.dtypes import BOOL, INT64
from fusile.targets.cpu.codegen.function import Function
from fusile.targets.cpu.codegen.value import Value

_LARGEST = 2**63 - 1
_TOO_LARGE = 1 << 62


class Arithmetic:
    """Computes each shared part once, so it serves only straight-line code in which no symbol changes."""

    def __init__(self, k: Function, load: Callable[[str], Value]) -> None:
        self._k, self._load = k, load
        self._values: dict[str, Value] = {}
        self._faults: list[Value] = []

    def __call__(self, size: Size) -> Value:
        if isinstance(size, int):
            return self._k.index(max(-_LARGEST - 1, min(size, _LARGEST)))
        if size.key not in self._values:
            factors = (
                [*map(self._atom, atoms), *[self(factor)] * (factor != 1 or not atoms)]
                for atoms, factor in terms_of(size)
            )
            terms = (reduce(self._product, each) for each in factors)
            self._values[size.key] = reduce(lambda a, b: a.intrinsic("sadd.sat", b), terms)
        return self._values[size.key]

    def measure(self, size: Size) -> Value:
        """A size that counts elements or bytes, and so cannot be near the end of int64."""
        value = self(size)
        if bounds(size)[1] >= _TOO_LARGE:
            self._faults.append(value >= _TOO_LARGE)
        return value

    def take_fault(self) -> Value | None:
        """Whether anything since the last time was too large."""
        faults, self._faults = self._faults, []
        return reduce(Value.__or__, faults) if faults else None

    def _product(self, a: Value, b: Value) -> Value:
        k = self._k
        pair = k.call("llvm.smul.with.overflow.i64", [a, b], "{i64, i1}")
        self._faults.append(Value(k, k.emit(f"extractvalue {{i64, i1}} {pair}, 1"), BOOL))
        return Value(k, k.emit(f"extractvalue {{i64, i1}} {pair}, 0"), INT64)

    def _atom(self, atom: Symbol | Call) -> Value:
        if atom.key not in self._values:
            self._values[atom.key] = self._load(atom.name) if isinstance(atom, Symbol) else self._call(atom)
        return self._values[atom.key]

    def _call(self, call: Call) -> Value:
        arguments = list(map(self, call.arguments))
        if call.function != "//":
            return reduce(Value.at_most if call.function == "min" else Value.at_least, arguments)
        if isinstance(constant := call.arguments[1], int) and constant.bit_count() == 1 and 0 < constant < _LARGEST:
            return arguments[0] >> (constant.bit_length() - 1)
        dividend, zero = arguments[0].at_least(-_LARGEST), arguments[1].equals(0)  # either would trap
        divisor = zero.select(1, arguments[1])
        quotient = dividend / divisor
        rest = dividend - quotient * divisor
        return zero.select(0, (~rest.equals(0) & ((rest ^ divisor) < 0)).select(quotient - 1, quotient))

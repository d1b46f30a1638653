"""Formulas of sizes, computed by machine code. Sums saturate, so that a slice may end at the largest int64.

A model with open sizes has thousands of steps of such arithmetic, which would take seconds to compile. So they are rows
of a table, and one small function runs them.
"""

from collections.abc import Callable, Hashable, Iterable
from enum import IntEnum
from functools import cache, partial, reduce

from fusile.ir.dims import Call, Size, Symbol, bounds, terms_of
from fusile.ir.dtypes import BOOL, INT64
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.runtime import frame as words

_LARGEST = 2**63 - 1
_TOO_LARGE = 1 << 62
_ROW_WORDS = 4  # the operation, and the slots of its operands and of its result


class _Operation(IntEnum):
    MULTIPLY, ADD, MIN, MAX, SHIFT, DIVIDE, MEASURE = range(7)


class Arithmetic:
    """Computes each shared part once, so it serves only straight-line code in which no symbol changes.

    `slot` gives each key a word of the frame, which holds the key from the start if that is an int. `symbol` gives the
    word of a symbol's name. `table` is what the frame's `TABLE` will point to.
    """

    def __init__(
        self, frame: Pointer, table: list[int], slot: Callable[[Hashable], int], symbol: Callable[[str], int]
    ) -> None:
        self._frame, self._table, self._slot, self._symbol = frame, table, slot, symbol
        self._slots: dict[Hashable, int] = {}  # of the formulas and the rows so far
        self._waiting: list[int] = []
        self._faults: list[Value] = []

    def __call__(self, size: Size) -> Value:
        return self._frame.function.index(_clamped(size)) if isinstance(size, int) else self._load(self._formula(size))

    def measure(self, *sizes: Size) -> Value:
        """The largest of some sizes that count elements or bytes."""
        return self._load(self._fold(_Operation.MAX, map(self.measured_slot, sizes)))

    def measured_slot(self, size: Size) -> int:
        """Where a count will be after `take_fault`. It cannot be near the end of int64."""
        slot = self._formula(size)
        return slot if bounds(size)[1] < _TOO_LARGE else self._row(_Operation.MEASURE, slot, slot)

    def take_fault(self) -> Value | None:
        """Whether anything since the last time was too large."""
        self._run_waiting()
        faults, self._faults = self._faults, []
        return reduce(Value.__or__, faults) if faults else None

    def _load(self, slot: int) -> Value:
        self._run_waiting()
        return self._frame[slot]

    def _run_waiting(self) -> None:
        if self._waiting:
            k, start = Function.of(self._frame), len(self._table)
            self._table += self._waiting
            self._faults.append(k.invoke(compute_rows(k.isa), self._frame, start, len(self._table)) > 0)
            self._waiting = []

    def _row(self, operation: _Operation, a: int, b: int) -> int:
        if (key := (operation, a, b)) not in self._slots:
            self._slots[key] = self._slot(key)
            self._waiting += [*key, self._slots[key]]
        return self._slots[key]

    def _fold(self, operation: _Operation, slots: Iterable[int]) -> int:
        return reduce(partial(self._row, operation), slots)

    def _formula(self, size: Size) -> int:
        if isinstance(size, int):
            return self._slot(_clamped(size))
        if size not in self._slots:
            factors = (
                [*map(self._atom, atoms), *map(self._formula, [factor] * (factor != 1 or not atoms))]
                for atoms, factor in terms_of(size)
            )
            self._slots[size] = self._fold(_Operation.ADD, (self._fold(_Operation.MULTIPLY, each) for each in factors))
        return self._slots[size]

    def _atom(self, atom: Symbol | Call) -> int:
        if isinstance(atom, Symbol):
            return self._symbol(atom.name)
        arguments, last = map(self._formula, atom.arguments), atom.arguments[-1]
        if atom.function == "//" and isinstance(last, int) and last.bit_count() == 1 and 0 < last < _LARGEST:
            return self._row(_Operation.SHIFT, next(arguments), self._formula(last.bit_length() - 1))
        operations = {"//": _Operation.DIVIDE, "min": _Operation.MIN, "max": _Operation.MAX}
        return self._fold(operations[atom.function], arguments)


def _clamped(number: int) -> int:
    return max(-_LARGEST - 1, min(int(number), _LARGEST))


@cache
def compute_rows(isa: Isa) -> Code:
    """`(frame, start, end)`: runs these rows of the table. Returns whether a result was too large."""
    k = Function(isa)
    frame, start, end = k.pointer_parameter(), k.integer_parameter(), k.integer_parameter()
    table, faulty = (frame + words.TABLE).load_pointer(INT64), k.var(k.constant(False, BOOL))
    with k.loop(end, start=start, step=_ROW_WORDS) as at:
        operation, a, b = table[at], frame[table[at + 1]], frame[table[at + 2]]
        product, overflows = _product(a, b)
        cheap = {
            _Operation.MULTIPLY: product,
            _Operation.ADD: a.intrinsic("sadd.sat", b),
            _Operation.MIN: a.at_most(b),
            _Operation.MAX: a.at_least(b),
            _Operation.SHIFT: a >> (b & 63),
        }
        result = k.var(a)
        for kind, value in cheap.items():
            result.value = operation.equals(kind).select(value, result.value)
        with k.when(operation.equals(_Operation.DIVIDE)):
            result.value = _floor_quotient(a, b)
        frame[table[at + 3]] = result.value
        faulty.value |= operation.equals(_Operation.MULTIPLY) & overflows
        faulty.value |= operation.equals(_Operation.MEASURE) & (a >= _TOO_LARGE)
    k.finish_with(faulty.value)
    return k.code()


def _product(a: Value, b: Value) -> tuple[Value, Value]:
    """And whether it has overflowed."""
    k = a.function
    pair = k.call("llvm.smul.with.overflow.i64", [a, b], "{i64, i1}")
    product, overflows = (k.emit(f"extractvalue {{i64, i1}} {pair}, {part}") for part in (0, 1))
    return Value(k, product, INT64), Value(k, overflows, BOOL)


def _floor_quotient(a: Value, b: Value) -> Value:
    dividend, zero = a.at_least(-_LARGEST), b.equals(0)  # either would trap
    divisor = zero.select(1, b)
    quotient = dividend / divisor
    rest = dividend - quotient * divisor
    return zero.select(0, (~rest.equals(0) & ((rest ^ divisor) < 0)).select(quotient - 1, quotient))

"""Putting elements in order, by keys that are unsigned integers. Of equal keys, the earlier place comes first."""

from __future__ import annotations

from typing import NamedTuple

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, DType, as_dtype, finite_range, working_type
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Operand, Value

_DIGITS = 256


def key_type(dtype: DType) -> DType:
    return as_dtype(f"uint{8 * working_type(dtype).itemsize}")


def sort_key(x: Value) -> Value:
    """It is ordered as `x` is, with both zeros equal and NaN above all."""
    unsigned, middle = key_type(x.dtype), 1 << 8 * x.dtype.itemsize - 1
    if x.dtype.kind != "f":
        return x.convert(unsigned) ^ (middle if x.dtype.kind == "i" else 0)
    bits = x.bitcast(unsigned)
    return x.is_nan().select(2 * middle - 1, (bits >= middle).select(-bits, bits + middle))


class Entry(NamedTuple):
    key: Value
    place: Value

    def precedes(self, other: Entry) -> Value:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.place < other.place))


class Entries(NamedTuple):
    keys: Tensor
    places: Tensor

    def get(self, slot: Operand) -> Entry:
        return Entry(self.keys[[slot]], self.places[[slot]])

    def put(self, slot: Operand, entry: Entry) -> None:
        self.keys[[slot]], self.places[[slot]] = entry


class Heap:
    """The first `size` entries among those that it is offered, with the last of them at the root."""

    def __init__(self, k: Kernel, dtype: DType, size: Size) -> None:
        self.k, self.size = k, k.index(size)
        self.slots = Entries(k.scratch(key_type(dtype), size), k.scratch(INT64, size))
        with k.loop(size) as slot:  # any entry precedes this
            self.slots.put(slot, Entry(*(k.constant(finite_range(x.dtype)[1], x.dtype) for x in self.slots)))

    @property
    def last(self) -> Entry:
        return self.slots.get(0)

    def offer(self, entry: Entry) -> None:
        with self.k.when(entry.precedes(self.last)):
            self._replace_root(entry, self.size)

    def drain(self, places: Tensor) -> None:
        with self.k.loop(self.size) as taken:
            left = self.size - 1 - taken
            places[[left]] = self.last.place
            self._replace_root(self.slots.get(left), left)

    def _replace_root(self, entry: Entry, size: Value) -> None:
        hole, slots = self.k.var(0), self.slots
        with self.k.forever() as leave_if:
            left = 2 * hole.value + 1
            leave_if(left >= size)
            right = (left + 1).at_most(size - 1)
            later = slots.get(left).precedes(slots.get(right)).select(right, left)
            leave_if((child := slots.get(later)).precedes(entry))
            slots.put(hole.value, child)
            hole.value = later
        slots.put(hole.value, entry)


class RadixSort:
    """Collects entries in the order of their places, and sorts them a byte at a time, the lowest first."""

    def __init__(self, k: Kernel, dtype: DType, capacity: Size) -> None:
        self.k, self.count = k, k.var(0)
        self._keys, self._places = k.scratch(key_type(dtype), 2, capacity), k.scratch(INT64, 2, capacity)

    def _side(self, side: Operand) -> Entries:
        return Entries(self._keys.at(side), self._places.at(side))

    def add(self, entry: Entry) -> None:
        self._side(0).put(self.count.value, entry)
        self.count.value += 1

    def sorted_places(self) -> Tensor:
        k, count, side, length = self.k, self.count.value, self.k.var(0), self._keys.dtype.itemsize
        tallies = k.scratch(INT64, length, _DIGITS)
        with k.nest(tallies.dims) as at:
            tallies[at] = k.index(0)
        with k.loop(count) as slot:
            key = self._keys[0, slot]
            for each in range(length):
                tallies[each, _digit(key, each)] += 1
        with k.when(count > 1), k.loop(length) as byte:
            starts, source, target = tallies.at(byte), self._side(side.value), self._side(side.value ^ 1)
            with k.when(starts[[_digit(source.keys[[0]], byte)]] < count):  # or all keys have the same byte here
                self._accumulate(starts)
                with k.loop(count) as slot:
                    entry = source.get(slot)
                    start = starts[[digit := _digit(entry.key, byte)]]
                    starts[[digit]] = start + 1
                    target.put(start, entry)
                side.value ^= 1
        return self._places.at(side.value)

    def _accumulate(self, tallies: Tensor) -> None:
        total = self.k.var(0)
        with self.k.loop(_DIGITS) as digit:
            tallies[[digit]], total.value = total.value, total.value + tallies[[digit]]


def _digit(key: Value, byte: Operand) -> Value:
    return (key.convert(INT64) >> 8 * byte) & _DIGITS - 1

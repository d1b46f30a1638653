"""Copying the rows of a crossed product, each at the size of the balanced weights."""

from dataclasses import dataclass
from functools import cache

from fusile.ir.dtypes import FLOAT32, INT32
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.ops.crossed import FACTOR, OWN_TERM

IS_CROSSED, BY_ROW = 2, 3  # a row has these numbers: its own term, its factor, and 1 or 0

_AHEAD = 512  # elements, in whole rows, by which the prefetches lead
_EXPONENT, _ONE = 0x7F80_0000, 0x3F80_0000  # as bits
_FACTORS = 2.0**-60, 2.0**60
_LEAST_SPREAD = 1 + 2.0**-16  # of a row's norm over its greatest element


@cache
def balance_routine(micro: Microkernel) -> Code:
    """Copies rows, each from `taps` runs, times the factors of their lines.

    A power of two then brings each one's root mean square near 1. So no row has a say in another's rounding.
    """
    k = Function(micro.isa)
    integer, pointer = k.integer_parameter, k.pointer_parameter
    a, rows, starts, taps, places, run = pointer(FLOAT32), integer(), pointer(), integer(), pointer(), integer()
    lines, copies, stride, by_row = pointer(FLOAT32), pointer(FLOAT32), integer(), pointer(FLOAT32)
    balancer = _Balancer(k, micro, taps, places, run, lines)
    lead = (run * taps + (_AHEAD - 1)) // (run * taps)
    with k.loop(rows + 1) as row:  # a row is scaled a round later, so that it need not wait for its factor
        with k.when(row < rows):
            later = starts[(row + lead).at_most(rows - 1)] - starts[row]
            balancer.gather(a + starts[row], later, copies + row * stride, by_row + row * BY_ROW)
        with k.when(row > 0):
            balancer.scale(copies + (row - 1) * stride, by_row + (row - 1) * BY_ROW)
    return k.code()


@dataclass(frozen=True)
class _Balancer:
    k: Function
    micro: Microkernel
    taps: Value
    places: Pointer  # of the runs in a row
    run: Value
    lines: Pointer

    def gather(self, row: Pointer, later: Value, copy: Pointer, numbers: Pointer) -> None:
        """A row with one element or none is not crossed, to stay exact. Nor is one with an infinity or a NaN."""
        k, lanes, whole = self.k, self.micro.lanes, self.run - self.run % self.micro.lanes
        peaks, squares = (k.var(k.constant(0, FLOAT32).splat(lanes)) for _ in range(2))

        def take(source: Pointer, place: Value, mask: Value | None = None) -> None:
            (source + later).prefetch()
            (copy + place).store(x := source.load(lanes, mask) * (self.lines + place).load(lanes, mask))
            peaks.value, squares.value = peaks.value.at_least(abs(x)), x.multiply_add(x, squares.value)

        with k.loop(self.taps) as tap:
            source, start = row + self.places[tap], tap * self.run
            with k.loop(whole, step=lanes) as at:
                take(source + at, start + at)
            with k.when(whole < self.run):
                take(source + whole, start + whole, k.first_lanes(self.run - whole, lanes))
        norm = squares.value.fold(Value.__add__).intrinsic("sqrt")
        size = norm * (2 / (self.run * self.taps).convert(FLOAT32)).intrinsic("sqrt")  # which rounds to the nearest
        factor = size.at_least(_FACTORS[0]).at_most(_FACTORS[1])
        numbers[FACTOR] = (factor.bitcast(INT32) & _EXPONENT).bitcast(FLOAT32)
        spread = norm > peaks.value.fold(Value.at_least) * _LEAST_SPREAD
        numbers[IS_CROSSED] = (spread & factor.equals(size)).convert(FLOAT32)

    def scale(self, copy: Pointer, numbers: Pointer) -> None:
        """For the row's own term, each lane multiplies its element by the next, and a third of those count."""
        k, lanes, chain, depth = self.k, self.micro.lanes, self.micro.chain, self.run * self.taps
        inverse = (2 * _ONE - numbers[FACTOR].bitcast(INT32)).bitcast(FLOAT32)
        firsts = zero = k.constant(0, FLOAT32).splat(lanes)
        totals = {start: k.var(zero) for start in range(0, chain * lanes, lanes)}

        def step(at: Value, count: Value | None = None) -> None:
            vectors = [(copy + at + start).load(lanes) * inverse for start in totals]
            for (start, total), x, after in zip(totals.items(), vectors, [*vectors[1:], zero], strict=True):
                (copy + at + start).store(x)
                added = x.multiply_add(x.shuffle(range(1, lanes + 1), after), total.value)
                total.value = added if count is None else k.first_lanes(count - start, lanes).select(added, total.value)

        with k.loop(whole := depth - depth % (chain * lanes), step=chain * lanes) as at:
            step(at)
        with k.when(whole < depth):
            step(whole, depth - depth % chain - whole)
        for start, total in totals.items():
            picked = [lane + lanes * ((start + lane) % chain == 0) for lane in range(lanes)]
            firsts = firsts.shuffle(picked, total.value)
        numbers[OWN_TERM] = (numbers[IS_CROSSED] > 0).select(firsts.fold(Value.__add__), 0)

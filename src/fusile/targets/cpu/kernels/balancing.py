"""Copying the rows of a crossed product, each at the size of the balanced weights."""

from dataclasses import dataclass
from functools import cache

from fusile.ir.dtypes import FLOAT32, INT32
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.microkernels.microkernel import Microkernel
from fusile.targets.cpu.ops.crossed import FACTOR, IS_CROSSED, NUMBERS, OWN_TERM

_AHEAD = 512  # elements, in whole rows, by which the prefetches lead
_ONE = 0x3F80_0000  # as bits
_FACTORS = 2.0**-60, 2.0**60
_SWAMPED = 2.0**-6  # of a balanced element
_LEAST_LEAD = 16  # of the elements that are not swamped, over those that are but are not zero
_MOST_TERM = 8  # times the root of the depth, which is the size of an ordinary sum


@cache
def balance_routine(micro: Microkernel, has_zeros: bool) -> Code:
    """Copies rows, each from `taps` runs, times the factors of their lines.

    A power of two then brings each one's root mean square near 1. So no row has a say in another's rounding.
    """
    k = Function(micro.isa)
    integer, pointer = k.integer_parameter, k.pointer_parameter
    a, rows, starts, taps, places, run = pointer(FLOAT32), integer(), pointer(), integer(), pointer(), integer()
    lines, copies, stride, by_row = pointer(FLOAT32), pointer(FLOAT32), integer(), pointer(FLOAT32)
    balancer = _Balancer(k, micro, has_zeros, taps, places, run, lines)
    lead = (run * taps + (_AHEAD - 1)) // (run * taps)
    with k.loop(rows + 1) as row:  # a row is scaled a round later, so that it need not wait for its factor
        with k.when(row < rows):
            later = starts[(row + lead).at_most(rows - 1)] - starts[row]
            balancer.gather(a + starts[row], later, copies + row * stride, by_row + row * len(NUMBERS))
        with k.when(row > 0):
            balancer.scale(copies + (row - 1) * stride, by_row + (row - 1) * len(NUMBERS))
    return k.code()


@dataclass(frozen=True)
class _Balancer:
    k: Function
    micro: Microkernel
    has_zeros: bool  # of the weights
    taps: Value
    places: Pointer  # of the runs in a row
    run: Value
    lines: Pointer

    def gather(self, row: Pointer, later: Value, copy: Pointer, numbers: Pointer) -> None:
        """An infinity or a NaN takes the size out of range, and so keeps the row from being crossed."""
        k, lanes, whole = self.k, self.micro.lanes, self.run - self.run % self.micro.lanes
        squares = k.var(k.constant(0, FLOAT32).splat(lanes))

        def take(source: Pointer, place: Value, mask: Value | None = None) -> None:
            (source + later).prefetch()
            (copy + place).store(x := source.load(lanes, mask) * (self.lines + place).load(lanes, mask))
            squares.value = x.multiply_add(x, squares.value)

        with k.loop(self.taps) as tap:
            source, start = row + self.places[tap], tap * self.run
            with k.loop(whole, step=lanes) as at:
                take(source + at, start + at)
            with k.when(whole < self.run):
                take(source + whole, start + whole, k.first_lanes(self.run - whole, lanes))
        mean = squares.value.fold(Value.__add__) / (self.run * self.taps).convert(FLOAT32)
        size = (2 * mean).intrinsic("sqrt")  # whose exponent is that of the nearest power of two
        factor = size.at_least(_FACTORS[0]).at_most(_FACTORS[1])
        numbers[FACTOR] = factor.binade()
        numbers[IS_CROSSED] = factor.equals(size).convert(FLOAT32)

    def scale(self, copy: Pointer, numbers: Pointer) -> None:
        """A row is not crossed if few of its elements are other than zero, or if its own term would swamp the sums. Nor
        if some elements swamp the rest, where a result may ignore those.

        For the term, each lane multiplies its element by the next, and a third of those products count.
        """
        k, lanes, chain, depth = self.k, self.micro.lanes, self.micro.chain, self.run * self.taps
        inverse = (2 * _ONE - numbers[FACTOR].bitcast(INT32)).bitcast(FLOAT32)
        firsts = zero = k.constant(0, FLOAT32).splat(lanes)
        totals = {start: k.var(zero) for start in range(0, chain * lanes, lanes)}
        leads = k.var(zero.bitcast(INT32))

        def step(at: Value, is_last: bool = False) -> None:
            masks = [k.first_lanes(depth - at - start, lanes) if is_last else None for start in totals]
            vectors = [
                (copy + at + start).load(lanes, mask) * inverse for start, mask in zip(totals, masks, strict=True)
            ]
            for (start, total), x, after in zip(totals.items(), vectors, [*vectors[1:], zero], strict=True):
                (copy + at + start).store(x)
                leads.value += self._lead(x)
                added = x.multiply_add(x.shuffle(range(1, lanes + 1), after), total.value)
                crossed = k.first_lanes(depth - depth % chain - at - start, lanes)
                total.value = crossed.select(added, total.value) if is_last else added

        with k.loop(whole := depth - depth % (chain * lanes), step=chain * lanes) as at:
            step(at)
        with k.when(whole < depth):
            step(whole, is_last=True)
        for start, total in totals.items():
            picked = [lane + lanes * ((start + lane) % chain == 0) for lane in range(lanes)]
            firsts = firsts.shuffle(picked, total.value)
        term, lead = firsts.fold(Value.__add__), leads.value.fold(Value.__add__)
        suits = (
            (numbers[IS_CROSSED] > 0) & (lead >= _LEAST_LEAD) & (term * term < _MOST_TERM**2 * depth.convert(FLOAT32))
        )
        numbers[IS_CROSSED], numbers[OWN_TERM] = suits.convert(FLOAT32), suits.select(term, 0)

    def _lead(self, x: Value) -> Value:
        counts = (~x.equals(0)).convert(INT32)
        return (abs(x) < _SWAMPED).select(-counts, counts) if self.has_zeros else counts

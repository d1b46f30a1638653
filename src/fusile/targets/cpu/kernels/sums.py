"""Long sums of floats. One running total would soon be too large to notice its terms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusile.ir.dims import Size, at_most
from fusile.targets.common.summation import compensated_add
from fusile.targets.cpu.codegen.function import Function, Variable


@contextmanager
def in_blocks(k: Function, totals: Sequence[Variable], steps: Size, block: int) -> Iterator[Callable[[], None]]:
    """For a loop that adds to `totals` up to `steps` times, and calls what this yields after each.

    After every `block` steps the totals are put by and begin anew, so no addition waits for that. On leaving, they
    hold the whole sums.
    """
    if at_most(steps, 2 * block) or totals[0].value.dtype.kind != "f":
        yield lambda: None
        return
    zero, left = totals[0].value, k.var(block)
    kept = [(total, k.var(zero), k.var(zero)) for total in totals]

    def count_step() -> None:
        left.value -= 1
        with k.when(left.value.equals(0)):
            left.value = k.index(block)
            for total, earlier, lost in kept:
                earlier.value, lost.value = compensated_add(earlier.value, lost.value, total.value)
                total.value = zero

    yield count_step
    for total, earlier, lost in kept:
        total.value = earlier.value + (total.value + lost.value)

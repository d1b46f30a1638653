"""Where each buffer lies in the arena, and during which kernels."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass

from fusile.ir.builtins import Allocate, Place
from fusile.ir.dims import value_of
from fusile.ir.module import Instruction
from fusile.ops.control import Control, nested
from fusile.ops.memory import results_of
from fusile.passes.memory.aliases import Aliases
from fusile.tools.perf import Trace


@dataclass(frozen=True)
class Lifetime:
    start: int  # in bytes, with several arenas laid end to end
    size: int
    kernels: range  # those during which it is live
    writers: list[int]  # the slowest first; several, if kernels work in place or fill parts of it


def lifetimes(trace: Trace) -> list[Lifetime]:
    aliases = Aliases.of(trace.module)
    controls = ((at, body) for at in trace.module if isinstance(at.op, Control) for body in at.op.modules)
    outermost = {inner: at for at, body in controls for inner in nested(body)}
    places = [aliases.place[outermost.get(at, at)] for at in trace.kernels]
    writers: dict[Instruction, list[int]] = defaultdict(list)
    for index, at in sorted(enumerate(trace.kernels), key=lambda pair: -trace.kernels[pair[1]].milliseconds):
        written = outermost[at].inputs[-1:] if at in outermost else results_of(at)  # a body's arena comes last
        for root in dict.fromkeys(aliases.root[result] for result in written):
            writers[root].append(index)
    found, bases, end = [], dict[Instruction, int](), 0
    for at, place in aliases.place.items():
        if isinstance(at.op, Allocate):
            bases[at], end = end, end + value_of(at.shape.bytes, trace.sizes)
        elif isinstance(at.op, Place) and writers[at] and (size := value_of(at.shape.bytes, trace.sizes)):
            start = bases[at.inputs[0]] + value_of(at.op.start, trace.sizes)
            live = range(bisect_left(places, place), bisect_right(places, aliases.last_read(at)))
            found.append(Lifetime(start, size, live, writers[at]))
    return found

"""Packing the buffers into arenas, so that those which are never live together share memory."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from fusile.ir.builtins import Allocate, Place
from fusile.ir.dims import Monomial, Size, at_most, ceil_divide, maximum, polynomial, terms_of, typical
from fusile.ir.dtypes import UINT8
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.passes.memory.aliases import Aliases
from fusile.passes.runner import takes_module

ALIGNMENT = 64  # bytes: a cache line
_MAX_CASES = 6
_MAX_LIVE = 64  # blocks among which gaps are sought, at a cost that grows with the square


@dataclass(eq=False)
class _Block:
    buffer: Instruction
    first: int
    last: int
    size: Size
    neighbours: list["_Block"] = field(default_factory=list)  # live at the same time


@takes_module
def plan_memory(module: Module) -> None:
    """Replaces each allocation with a `place` in an arena, at an offset that is a formula of the sizes.

    A size that depends on data is known only midway, so the buffers that wait for it get an arena of their own.
    """
    module.seal()
    aliases = Aliases.of(module)
    bound_at = {dim.symbol: index for at, index in aliases.place.items() for dim in at.op.binds}
    arenas: dict[tuple[str, int], list[_Block]] = defaultdict(list)
    for at, index in aliases.place.items():
        if isinstance(at.op, Allocate) and not any(isinstance(reader.op, Place) for reader in at.readers):
            stage = max((bound_at.get(symbol, -1) for symbol in at.shape.symbols), default=-1)
            size = ceil_divide(at.shape.bytes, ALIGNMENT) * ALIGNMENT
            arenas[at.op.space, stage].append(_Block(at, index, aliases.last_read(at), size))
    for (space, _), blocks in arenas.items():
        starts, total = _offsets(_stacked(blocks))
        arena = Allocate(Shape(UINT8, [total]), space)()
        for block in blocks:
            module.substitute(block.buffer, Place(block.buffer.shape, starts[block])(arena))


def _find_neighbours(blocks: list[_Block]) -> set[_Block]:
    """Returns the crowd: the longest-lived blocks wherever too many are live. They become nobody's neighbours."""
    live: list[_Block] = []
    crowd: set[_Block] = set()
    for block in blocks:
        live = [other for other in live if other.last >= block.first]
        if len(live) == _MAX_LIVE:
            crowd.add(longest := max(live, key=lambda other: other.last))
            live.remove(longest)
        for other in live:
            other.neighbours.append(block)
            block.neighbours.append(other)
        live.append(block)
    return crowd


def _stacked(blocks: list[_Block]) -> list[_Block]:
    """The blocks from the bottom up."""
    crowd = _find_neighbours(blocks)
    return _in_lanes([x for x in blocks if x in crowd]) + _in_gaps([x for x in blocks if x not in crowd])


def _in_lanes(blocks: list[_Block]) -> list[_Block]:
    """Each takes over the lane of a dead block of about its size, or else opens a new one. That needs no search."""
    lanes: dict[_Block, tuple[int, int]] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each magnitude, a heap of (until when, lane)
    for block in blocks:
        heap = taken[magnitude := typical(block.size).bit_length()]
        lane = heapq.heappop(heap)[1] if heap and heap[0][0] < block.first else len(heap)
        heapq.heappush(heap, (block.last, lane))
        lanes[block] = magnitude, lane
    return sorted(blocks, key=lanes.__getitem__)


def _in_gaps(blocks: list[_Block]) -> list[_Block]:
    """At typical sizes, each takes the lowest gap that the larger ones left."""
    spans: dict[_Block, tuple[int, int]] = {}
    for size, block in sorted(((typical(block.size), block) for block in blocks), key=lambda pair: -pair[0]):
        start = 0
        for low, high in sorted(spans[other] for other in block.neighbours if other in spans):
            if start + size <= low:
                break
            start = max(start, high)
        spans[block] = start, start + size
    return sorted(blocks, key=spans.__getitem__)


def _offsets(stacked: list[_Block]) -> tuple[dict[_Block, Size], Size]:
    """At any sizes, a block starts where the blocks that it lands on end. Also returns the height of the stack."""
    starts: dict[_Block, Size] = {}
    times = [0]
    skyline: list[list[Size]] = [[]]  # from each of the times on, the stack ends at the largest of these
    for block in stacked:
        left, right = bisect_right(times, block.first) - 1, bisect_right(times, block.last)
        cases = _largest(end for ends in skyline[left:right] for end in ends)
        starts[block] = maximum(*cases)
        steps = {times[left]: skyline[left], block.first: [case + block.size for case in cases]}
        if right == len(times) or block.last + 1 < times[right]:
            steps[block.last + 1] = skyline[right - 1]
        times[left:right], skyline[left:right] = steps, steps.values()
    return starts, maximum(*_largest(end for ends in skyline for end in ends))


def _largest(sizes: Iterable[Size]) -> list[Size]:
    """A short list whose maximum is, at any sizes, at least that of `sizes` and 0."""
    cases: list[Size] = []
    for size in sorted(dict.fromkeys(sizes), key=typical, reverse=True):
        if not any(at_most(size, case) for case in cases):
            cases.append(size)
    if len(cases) > _MAX_CASES:
        cases[_MAX_CASES - 1 :] = [_upper_bound(cases[_MAX_CASES - 1 :])]
    return cases or [0]


def _upper_bound(sizes: list[Size]) -> Size:
    """Term by term, since maxima of whole sizes would nest, and double in length with each block."""
    factors = [dict(terms_of(size)) for size in sizes]
    monomials: dict[Monomial, None] = {monomial: None for terms in factors for monomial in terms}
    total: Size = 0
    for monomial in monomials:
        term, own = polynomial([(monomial, 1)]), [terms.get(monomial, 0) for terms in factors]
        total += max(own) * term + (max(own) - min(own)) * maximum(-term, 0)  # a negative term wants the least factor
    return total

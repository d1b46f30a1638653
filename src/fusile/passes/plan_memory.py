"""Packing the buffers into arenas, so that those which are never live together share memory."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from fusile.ir.builtins import Allocate, Place
from fusile.ir.dims import Monomial, Size, at_most, ceil_divide, maximum, polynomial, terms_of, typical
from fusile.ir.dtypes import UINT8
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.passes.aliases import Aliases

ALIGNMENT = 64  # bytes: a cache line
_MAX_CASES = 6


@dataclass(eq=False)
class _Block:
    buffer: Instruction
    first: int
    last: int
    size: Size
    neighbours: list["_Block"] = field(default_factory=list)  # live at the same time
    ends: list[Size] = field(default_factory=list)  # the block ends at the largest of these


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
        _find_neighbours(blocks)
        starts = _offsets(_stacked(blocks))
        total = maximum(*_largest(end for block in blocks for end in block.ends))
        arena = Allocate(Shape(UINT8, [total]), space)()
        for block in blocks:
            module.substitute(block.buffer, Place(block.buffer.shape, starts[block])(arena))


def _find_neighbours(blocks: list[_Block]) -> None:
    live: list[_Block] = []
    for block in blocks:
        live = [other for other in live if other.last >= block.first]
        for other in live:
            other.neighbours.append(block)
            block.neighbours.append(other)
        live.append(block)


def _stacked(blocks: list[_Block]) -> list[_Block]:
    """The blocks from the bottom up. At typical sizes, each takes the lowest gap that the larger ones left."""
    spans: dict[_Block, tuple[int, int]] = {}
    for size, block in sorted(((typical(block.size), block) for block in blocks), key=lambda pair: -pair[0]):
        start = 0
        for low, high in sorted(spans[other] for other in block.neighbours if other in spans):
            if start + size <= low:
                break
            start = max(start, high)
        spans[block] = start, start + size
    return sorted(blocks, key=spans.__getitem__)


def _offsets(stacked: list[_Block]) -> dict[_Block, Size]:
    """At any sizes, a block starts where the neighbours below it end."""
    starts: dict[_Block, Size] = {}
    under: dict[_Block, set[_Block]] = {}
    for block in stacked:
        below = [other for other in block.neighbours if other in under]
        buried = set[_Block]()  # each ends before another one starts
        for other in sorted(below, key=lambda other: -len(under[other])):
            if other not in buried:
                buried |= under[other]
        under[block] = buried.union(below)
        cases = _largest(end for other in below if other not in buried for end in other.ends)
        starts[block], block.ends = maximum(*cases), [case + block.size for case in cases]
    return starts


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

"""Grouping instructions into kernels.

A group is an anchor with the pointwise chain that follows it, or else any mix of pointwise operators and reductions
that share one iteration space and one set of reduced axes. Only the latter may have several results.
"""

import heapq
from collections.abc import Callable, Sequence

from fusile.ir.builtins import Element, Literal
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ir.shape import Dims, Order
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor
from fusile.ops.pointwise import Contiguous, Layout, Pointwise
from fusile.ops.reduce import Reduce
from fusile.passes.forget_buffers import forget_sharing
from fusile.passes.runner import takes_module

MAX_GROUP = 64  # instructions; a longer chain gains nothing, and LLVM's time grows faster than its length
_WIDENING_STEPS = 3  # a conversion, a zero point and a scale


@takes_module
def fuse(module: Module, fusible: Callable[[Instruction], bool] = lambda at: at.shape.is_numeric) -> None:
    """`fusible` tells which instructions the target can generate code for."""
    forget_sharing(module)
    place = {at: index for index, at in enumerate(module)}
    free = {at for at in place if isinstance(at.op, Anchor | Pointwise | Reduce) and fusible(at)}
    groups: list[list[Instruction]] = []

    def claim(group: list[Instruction]) -> None:
        free.difference_update(group)
        groups.append(group)

    for at in place:
        if at in free and isinstance(at.op, Anchor):
            claim(_with_epilogue(at, free, place))
    for at in reversed(place):
        if at in free:
            claim(_with_producers(at, free, place))
    for group in _merged(groups, place):
        if len(group) > 1:
            replace_group(module, results_in(group), fused(group))


def _merged(groups: list[list[Instruction]], place: dict[Instruction, int]) -> list[list[Instruction]]:
    """A group joins the first to read it, if that walks the same elements and rows. The others then read a further
    result of that kernel. A group runs where its last member stands."""
    groups = sorted(groups, key=lambda group: place[group[-1]])
    group_of = {at: group for group in groups for at in group}
    for group in groups:
        homes = (group_of.get(reader, [reader]) for at in group for reader in at.readers)
        first = min((home for home in homes if home is not group), key=lambda home: place[home[-1]], default=None)
        if first and first[-1] in group_of and _may_join(group, first):
            first[:] = sorted([*group, *first], key=place.__getitem__)
            group_of.update(dict.fromkeys(group, first))
            group.clear()
    return groups


def _may_join(group: list[Instruction], reader: list[Instruction]) -> bool:
    if isinstance(group[0].op, Anchor) or isinstance(reader[0].op, Anchor) or len(group) + len(reader) > MAX_GROUP:
        return False
    result, own, theirs = group[-1], _reductions(group), _reductions(reader)
    walks_alike = own == theirs if own else all(space == result.dims for space, _ in theirs)
    return walks_alike and reader[-1].dims == result.dims and result.shape.lies_in(reader[-1].shape.order)


def _reductions(group: list[Instruction]) -> set[tuple[Dims, Dims]]:
    """The dimensions before and after."""
    return {(at.inputs[0].dims, at.dims) for at in group if isinstance(at.op, Reduce)}


def _extent(dims: Dims) -> tuple[bool, ...]:
    """Which axes have more than one element. Between an operand and its reader, that tells who broadcasts."""
    return tuple(dim != 1 for dim in dims)


def _with_epilogue(anchor: Instruction, free: set[Instruction], place: dict[Instruction, int]) -> list[Instruction]:
    """The longest run of pointwise readers after which only one value is still needed."""
    group, best = [anchor], 1
    waiting = set(anchor.readers)
    while waiting and len(group) < MAX_GROUP:
        waiting.remove(reader := min(waiting, key=place.__getitem__))
        if reader not in free or not isinstance(reader.op, Pointwise) or _extent(reader.dims) != _extent(anchor.dims):
            break
        if (order := _stated_order(reader)) and order[-1] != anchor.shape.order[-1]:
            break  # the anchor could not store whole vectors
        group.append(reader)
        if not waiting:
            best = len(group)
        waiting.update(reader.readers)
    members = set(group[:best])
    sides = {x for at in group[1:best] for x in at.inputs} - members
    members.update(at for x in sides if members.issuperset(x.readers) for at in _widening(x, free))
    return [anchor, *sorted(members - {anchor}, key=place.__getitem__)]


def _widening(last: Instruction, free: set[Instruction]) -> list[Instruction]:
    """The few steps by which `last` comes from a narrower tensor, such as a quantized residual, if it does."""
    chain = [last]
    while len(chain) <= _WIDENING_STEPS and (at := chain[-1]) in free and isinstance(at.op, Pointwise):
        source, *others = at.inputs
        if source.dims != at.dims or any(x.dims == at.dims and not isinstance(x.op, Literal) for x in others):
            break
        if source.dtype.itemsize < at.dtype.itemsize:
            return chain
        if len(source.readers) > 1:
            break
        chain.append(source)
    return []


def _with_producers(root: Instruction, free: set[Instruction], place: dict[Instruction, int]) -> list[Instruction]:
    """`root`, and the instructions before it that only the group reads and that fit its loops."""
    members: dict[Instruction, None] = {}
    full, row = _extent(root.dims), None  # `row` is the extent of a reduction's result
    space = root.dims
    candidates = [(-place[root], root)]
    seen = {root}
    while candidates and len(members) < MAX_GROUP:
        _, at = heapq.heappop(candidates)
        if at is not root and not all(reader in members for reader in at.readers):
            continue
        extent = _extent(at.dims)
        if isinstance(at.op, Reduce):
            before = at.inputs[0].dims
            if row is None and extent == full:
                space, full = before, _extent(before)  # all members so far work on the reduced result
            elif row not in (None, extent) or _extent(before) != full or any(before[a] != space[a] for a in at.op.axes):
                continue
            row = extent
        elif extent != full:
            if len(extent) != len(full) or row not in (None, extent):
                continue
            if not _follows_reduction(at, full, free):
                continue  # fusing it would compute it again for each element that it is broadcast to
            row = extent
        members[at] = None
        for operand in (set(at.inputs) & free) - seen:
            seen.add(operand)
            heapq.heappush(candidates, (-place[operand], operand))
    return list(members)[::-1]


def _follows_reduction(at: Instruction, full: tuple[bool, ...], free: set[Instruction]) -> bool:
    """Whether `at` is a few pointwise steps away from a reduction over the space."""
    frontier = {at}
    for _ in range(8):
        frontier = {x for step in frontier for x in step.inputs if x in free and _extent(x.dims) == _extent(at.dims)}
        if any(isinstance(x.op, Reduce) and _extent(x.inputs[0].dims) == full for x in frontier):
            return True
    return False


def _stated_order(at: Instruction) -> Order | None:
    return at.shape.order if isinstance(at.op, Layout | Contiguous) else None


def fused(group: Sequence[Instruction]) -> Instruction:
    """One instruction that computes the group's results. Literals of one element move into its body."""
    first, last, results = group[0], group[-1], results_in(group)
    anchored = isinstance(first.op, Anchor)
    outside = dict.fromkeys(operand for at in group for operand in at.inputs if operand not in group)
    scalars = [x for x in outside if isinstance(x.op, Literal) and x.op.data.size == 1]
    scalars = [x for x in scalars if not (anchored and x in first.inputs)]
    order = first.shape.order if anchored else None
    if len(results) > 1 or any(isinstance(at.op, Reduce | Layout | Contiguous) for at in group):
        order = last.shape.order
    return enclosed([*scalars, *group], lambda body: Fused(body, order), results)


def results_in(group: Sequence[Instruction]) -> list[Instruction]:
    """The last member, and before it any other that is read from outside."""
    return [*(at for at in group[:-1] if any(reader not in group for reader in at.readers)), group[-1]]


def replace_group(module: Module, results: Sequence[Instruction], kernel: Instruction) -> None:
    """The kernel takes the place of the last result. All readers of the others must run later."""
    if len(results) == 1:
        module.substitute(results[0], kernel)
        return
    module.insert(kernel, before=module.after(results[-1]))
    for index, at in reversed(list(enumerate(results))):
        module.substitute(at, module.insert(Element(index)(kernel), module.after(kernel), at.origins))


def enclosed(
    members: Sequence[Instruction], operator: Callable[[Module], Op], results: Sequence[Instruction] = ()
) -> Instruction:
    """An instruction of the operator whose body is `members`, and gives `results` or else the last of them. What they
    read from outside becomes its operands."""
    operands = list(dict.fromkeys(x for at in members for x in at.inputs if x not in members))
    body = Module()
    inner = {x: body.add_parameter(f"p{index}", x.shape.as_standard()) for index, x in enumerate(operands)}
    for at in members:
        inner[at] = body.insert(at.op(*(inner[x] for x in at.inputs)))
    body.add_return(inner[at] for at in results or members[-1:])
    result = operator(body)(*operands)
    result.origins = tuple(dict.fromkeys(origin for at in members if at.inputs for origin in at.origins))
    return result

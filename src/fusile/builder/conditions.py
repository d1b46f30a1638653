"""Values that depend on sizes alone. Guards can vouch for them, so a call need not stop to look at them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusile.builder.tracking import track
from fusile.ir.builtins import Literal
from fusile.ir.dims import Size, all_static, polynomial, value_of
from fusile.ir.dtypes import INT32, INT64, Array
from fusile.ir.evaluate import compute, evaluate
from fusile.ir.guards import Guard
from fusile.ir.module import Instruction, ancestors
from fusile.ops.pointwise import Comparison, Convert
from fusile.ops.sizes import Sizes
from fusile.ops.views import Reshape


def deciding_symbols(root: Instruction) -> set[str]:
    """The symbols that give `root` its value; none if it is a constant, or if data has a say."""
    needed = ancestors(root)
    if not all(at.op.pure and not at.op.binds for at in needed):
        return set()
    return {symbol.name for at in needed for symbol in at.op.symbols}


def value_at(root: Instruction, sizes: Mapping[str, int]) -> Array:
    values: dict[Instruction, Any] = {}
    for at in ancestors(root):
        values[at] = compute(at, [values[operand] for operand in at.inputs], dict(sizes), evaluate)
    return np.array(values[root])


def guards_for_value(root: Instruction, sizes: Mapping[str, int]) -> Iterator[Guard]:
    """What keeps `root` as it is at `sizes`. Sizes that are only compared need to keep no more than their order."""
    comparisons: list[list[Array]] = []

    def compares_sizes(at: Instruction) -> bool:
        operands = [known for operand in at.inputs if (known := _known_sizes(operand)) is not None]
        if found := isinstance(at.op, Comparison) and len(operands) == len(at.inputs):
            comparisons.append(operands)
        return found

    for at in ancestors(root, stop=compares_sizes):
        own = at.op.values if isinstance(at.op, Sizes) else [polynomial([((each,), 1)]) for each in at.op.symbols]
        yield from (Guard(size, "==", value_of(size, sizes)) for size in own)
    for operands in comparisons:
        yield from (_order(a, b, sizes) for a, b in np.broadcast(*operands))


def _order(a: Size, b: Size, sizes: Mapping[str, int]) -> Guard:
    difference = value_of(a - b, sizes)
    if not difference:
        return Guard(a, "==", b)
    return Guard(a + 1, "<=", b) if difference < 0 else Guard(b + 1, "<=", a)


def _known_sizes(instruction: Instruction) -> Array | None:
    match instruction:
        case Instruction(Literal(data)) if data.dtype in (INT32, INT64):
            return data.astype(object)
        case Instruction(Reshape(), [Instruction(Sizes(values))]) if not instruction.shape.dynamic:
            return np.array(values, object).reshape(all_static(instruction.dims))
        case Instruction(Convert(dtype), [x]) if dtype in (INT32, INT64):
            return None if (sizes := _known_sizes(x)) is None else track(instruction, [sizes])
    return None

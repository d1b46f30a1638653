"""Copying the right operand of a product into panels."""

from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor, as_value
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed import Pack


@kernel(Pack)
def pack(k: Kernel, op: Pack, result: Tensor, b: Tensor) -> None:
    *stack, panels, depth, width = result.dims
    with k.parallel([*stack, panels], depth * width) as (*index, panel):
        copy_panel(k, result.at(*index, panel), b.at(*index), panel * width, k.index(depth), op.width)


def copy_panel(k: Kernel, panel: Tensor, b: Tensor, first: Value, depth: Value, width: int, scale: float = 1) -> None:
    """panel[p, c] = b[p, first + c] * scale, and zero past the last column of b."""
    columns, lanes, done = b.dims[1], k.isa.lanes(b.dtype), k.index(0)

    def store(p: Value, column: Value, line: Value) -> None:
        panel[p, Lanes(column, line.lanes)] = line if scale == 1 else line * scale

    if b.shape.strides[0] == 1 != b.shape.strides[1]:
        done = depth - depth % lanes
        with k.loop(width, step=lanes) as column, k.loop(done, step=lanes) as p:
            start = first + column
            square = [b[Lanes(p, lanes), (start + lane).at_most(columns - 1)] for lane in range(lanes)]
            inside = k.first_lanes(k.index(columns) - start, lanes) if columns % width != 0 else None
            for step, line in enumerate(_transposed(square)):
                store(p + step, column, line if inside is None else inside.select(line, 0))
    wanted = Lanes(first, width)
    whole = first + width <= columns
    with k.when(whole), k.loop(depth, start=done) as p:
        store(p, k.index(0), b[p, wanted].splat(width))
    if columns % width != 0:
        with k.when(~whole), k.loop(depth, start=done) as p:
            with k.masked(as_value(k, wanted) < columns):
                line = b[p, wanted]
            store(p, k.index(0), line.splat(width))


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, turned by swapping the off-diagonal blocks of ever smaller squares."""
    rows, size = list(rows), len(rows)
    for half in (1 << power for power in range(size.bit_length() - 1)):
        for top in (row for row in range(size) if not row & half):
            a, b = rows[top], rows[top + half]
            rows[top] = a.shuffle([size + lane - half if lane & half else lane for lane in range(size)], b)
            rows[top + half] = a.shuffle([size + lane if lane & half else lane + half for lane in range(size)], b)
    return rows

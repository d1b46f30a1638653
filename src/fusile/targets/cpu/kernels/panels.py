"""Copying the right operand of a product into panels."""

from fusile.ir.dims import Size, ceil_divide, static
from fusile.targets.cpu.codegen.intrinsics import bfloat_pairs
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed import Pack


@kernel(Pack)
def pack(k: Kernel, op: Pack, result: Tensor, b: Tensor) -> None:
    *stack, panels, lines, width = result.dims
    with k.parallel([*stack, panels], lines * width) as (*index, panel):
        copy_panel(k, result.at(*index, panel), b.at(*index), panel * width, b.dims[-2], op.width)
        if op.lines > 1:
            clear_rest(k, result.at(*index, panel), b.dims[-2])


def clear_rest(k: Kernel, panel: Tensor, depth: Size) -> None:
    """The lines of a panel of pairs that lie beyond the depth."""
    lines, width = panel.dims
    with k.loop(lines, start=ceil_divide(depth, 2)) as line:
        panel[line, Lanes(k.index(0), static(width))] = k.constant(0, panel.dtype)


def widest_vector(width: int) -> int:
    """The greatest power of two that divides a panel's width."""
    return width & -width


def copy_panel(
    k: Kernel, panel: Tensor, b: Tensor, first: Value, depth: Operand, needed: Operand, scale: float = 1
) -> None:
    """panel[p, c] = b[p, first + c] * scale, for the `needed` columns at least, and zero past the last column of b.

    A panel of another type than b's takes pairs of bfloat16.
    """
    copier = _Copier(k, panel, b, first, k.index(depth), scale)
    if b.shape.strides[0] == 1 != b.shape.strides[1]:
        copier.turn_columns(needed, ragged=not isinstance(depth, int) or depth % copier.square != 0)
    else:
        copier.copy_rows()


class _Copier:
    def __init__(self, k: Kernel, panel: Tensor, b: Tensor, first: Value, depth: Value, scale: float) -> None:
        self.k, self.panel, self.b, self.first, self.depth, self.scale = k, panel, b, first, depth, scale
        self.per_word, self.lanes = 1 if panel.dtype == b.dtype else 2, k.isa.lanes(b.dtype)
        self.width, self.columns, self.square = static(panel.dims[-1]), b.dims[1], self.lanes * self.per_word
        self.lines = (depth + (self.per_word - 1)) // self.per_word

    def _words(self, x: Value) -> Value:
        x = x if self.scale == 1 else x * self.scale
        return x if self.per_word == 1 else bfloat_pairs(x)

    def turn_columns(self, needed: Operand, ragged: bool) -> None:
        k, whole = self.k, self.depth - self.depth % self.square
        with k.loop(needed, step=self.lanes) as column:
            with k.loop(whole, step=self.square) as p:
                for step, words in enumerate(self._turned(p, column)):
                    self.panel[p // self.per_word + step, Lanes(column, self.lanes)] = words
            if ragged:
                with k.when(whole < self.depth):
                    with k.masked(k.first_lanes(self.depth - whole, self.square)):
                        square = self._turned(whole, column)
                    for step in reversed(range(self.lanes)):  # those past the end land on the last line, before it does
                        line = (whole // self.per_word + step).at_most(self.lines - 1)
                        self.panel[line, Lanes(column, self.lanes)] = square[step]

    def _turned(self, p: Value, column: Value) -> list[Value]:
        start, along = self.first + column, Lanes(p, self.square)
        columns = (self.b[along, (start + lane).at_most(self.columns - 1)] for lane in range(self.lanes))
        square = _transposed([self._words(each) for each in columns])
        if self.columns % self.width == 0:
            return square
        inside = self.k.first_lanes(self.k.index(self.columns) - start, self.lanes)
        return [inside.select(words, 0) for words in square]

    def copy_rows(self) -> None:
        k, whole = self.k, self.first + self.width <= self.columns
        with k.when(whole):
            self._copy_rows(masked=False)
        if self.columns % self.width != 0:
            with k.when(~whole):
                self._copy_rows(masked=True)

    def _copy_rows(self, masked: bool) -> None:
        k, count = self.k, widest_vector(self.width)
        with k.loop(self.lines) as line:
            for column in range(0, self.width, count):
                wanted, p = Lanes(self.first + column, count), line * self.per_word
                with k.masked(k.first_lanes(k.index(self.columns) - wanted.start, count) if masked else None):
                    x = self.b[p, wanted].splat(count)
                    if self.per_word == 2:
                        below = self.b[(p + 1).at_most(self.depth - 1), wanted].splat(count)
                        zipped = [lane + row * count for lane in range(count) for row in (0, 1)]
                        x = x.shuffle(zipped, (p + 1 < self.depth).select(below, 0))
                self.panel[line, Lanes(k.index(column), count)] = self._words(x)


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, turned by swapping the off-diagonal blocks of ever smaller squares."""
    rows, size = list(rows), len(rows)
    for half in (1 << power for power in range(size.bit_length() - 1)):
        for top in (row for row in range(size) if not row & half):
            a, b = rows[top], rows[top + half]
            rows[top] = a.shuffle([size + lane - half if lane & half else lane for lane in range(size)], b)
            rows[top + half] = a.shuffle([size + lane if lane & half else lane + half for lane in range(size)], b)
    return rows

"""Long rows, which a loop reads piece by piece. If they are few, several programs each take a share."""

from collections.abc import Iterator, Sequence

from fusile.ir.dtypes import DType
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block, tiles
from fusile.targets.gpu.codegen.value import Value
from fusile.targets.gpu.planning.plans import Plan


class Share:
    """Begins a phase, in which a program has a block of rows: all of their columns, or a share if it is `split`."""

    def __init__(self, k: Kernel, plan: Plan, rows: Sequence[Walk], columns: Sequence[Walk], split: bool = True):
        self._kernel, self._plan, self._columns = k, plan, columns
        self._splits, self._height = plan.splits if split else 1, tiles(rows, plan.rows) * plan.rows
        row, self.number = k.programs(tiles(rows, plan.rows), self._splits)
        self.rows, self.first = block(k, rows, row, plan.rows, 0), block(k, columns, 0, plan.columns, 1)

    def pieces(self) -> Iterator[Span]:
        k, plan = self._kernel, self._plan
        if not plan.looped:
            yield self.first
            return
        with k.shared_loop(tiles(self._columns, plan.columns), self._splits, self.number) as piece:
            yield block(k, self._columns, piece, plan.columns, 1)

    def _parts(self, slot: int, dtype: DType) -> Tensor:
        parts = Tensor.scratch(self._kernel, f"parts{slot}", dtype, self._height * self._plan.splits)
        return parts.moved(self.rows.position * self._plan.splits)

    def leave(self, slot: int, part: Value) -> None:
        """Keeps a value for each row, for later phases."""
        self._parts(slot, part.dtype).moved(self.number).store(part)

    def left(self, slot: int, dtype: DType) -> Value:
        """What all shares have left, a column for each."""
        return self._parts(slot, dtype).moved(self._kernel.lanes(self._plan.splits, 1)).load()

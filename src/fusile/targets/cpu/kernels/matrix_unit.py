"""The blocked product on a matrix unit, which works beside the vector units and outruns the caches."""

from fusile.ir.dims import ceil_divide, maximum, minimum, typical
from fusile.ir.dtypes import UINT8
from fusile.targets.cpu.codegen.kernel import CACHE_LINE
from fusile.targets.cpu.codegen.pointer import Pointer
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.microkernels.amx import SIDE, Amx
from fusile.targets.cpu.microkernels.microkernel import WORD

_STREAMS = 4  # in which the next panel is prefetched, since memory yields more to several


class MatrixUnitProduct(BlockedProduct):
    """The unit loads rows only at even distances, and in whole lines of cache. So a task first copies its rows, or
    a convolution's windows, side by side. Each tile then takes the whole depth, in steps of one such line. Between
    the steps, the vector units take the tile before it through the epilogue.
    """

    tile: Amx

    def _compute(self, task: Task) -> None:
        k, tile = self.k, self.tile
        self.steps = ceil_divide(self.depth, SIDE * tile.per_word)
        self.strips = (task.rows + (tile.rows - 1)) // tile.rows
        left, sums = self._staged(task), k.scratch(tile.sums, tile.rows, tile.columns)
        stride = left.shape.strides[0]
        passing = typical(minimum(self.height, self.rows) * stride) > k.isa.first_cache
        rounds = maximum(self.steps, 1)  # sums of nothing have an epilogue too
        share = (k.index(rounds) + (tile.rows - 1)) // rounds  # of a tile's rows, for each step
        row, end, column = k.var(0), k.var(0), k.var(0)  # of the sums that wait

        with tile.configured(sums.pointer), k.loop(task.last + 1, start=task.first) as panel:
            real = panel < task.last  # one more round finishes the last tile
            right, ahead = self._panel(task, panel, real)
            fetched = k.var(0)
            with k.loop(real.select(task.rows, 1), step=tile.rows) as top:
                rows = (task.rows - top).at_most(tile.rows)
                tile.clear(k)
                with k.loop(rounds) as step:
                    with k.when(real & (k.index(self.steps) > 0)):
                        lines = right + step * (SIDE * tile.columns)
                        tile.add_square(rows, left.at(top, step * CACHE_LINE).pointer, stride, lines, passing)
                        if ahead:
                            fetched.value = self._prefetch(ahead, fetched.value)
                    with k.loop(stop := (row.value + share).at_most(end.value), start=row.value) as finished:
                        self._finish_row(task, finished, column.value, sums.at(finished % tile.rows))
                    row.value = stop
                with k.when(real):
                    tile.store(rows, sums.pointer)
                row.value, end.value, column.value = top, top + rows, panel * tile.columns

    def _staged(self, task: Task) -> Tensor:
        """Bytes, with zeros after the depth. An odd number of lines in a row spreads the rows over the cache's sets."""
        k, size = self.k, self.a.dtype.itemsize
        left = k.scratch(UINT8, self.height + 1, (self.steps // 2 * 2 + 1) * CACHE_LINE)
        taps, run = [*self.outer_taps, self.taps], self.run * size
        with k.loop(task.rows) as row:
            source, target = task.a + self.offsets[(row,)], k.var(0)
            with k.nest([dim for dim, _ in taps]) as index:
                start = source + sum((at * stride for at, (_, stride) in zip(index, taps, strict=True)), k.index(0))
                for part in k.vector_loop(run, CACHE_LINE):
                    line = (start.cast(UINT8) + part.start).load(CACHE_LINE, k.mask)
                    left.at(row, target.value + part.start).pointer.store(line)
                target.value += run
            if self.depth * size % CACHE_LINE != 0:
                left.at(row, target.value).pointer.store(k.constant(0, UINT8).splat(CACHE_LINE))
        return left

    def _panel(self, task: Task, panel: Value, real: Value) -> tuple[Pointer, Pointer | None]:
        """And the one to prefetch."""
        return task.b.at(panel).pointer, task.b.at((panel + 1 < task.last).select(panel + 1, task.then)).pointer

    def _prefetch(self, panel: Pointer, done: Value) -> Value:
        """One step's share. Returns how far each stream has come."""
        per_step = SIDE * self.tile.columns * WORD // _STREAMS
        stop = done + (self.strips + (per_step - 1)) // self.strips
        with self.k.loop(stop, start=(done + (CACHE_LINE - 1)) & -CACHE_LINE, step=CACHE_LINE) as at:
            for stream in range(_STREAMS):
                (panel.cast(UINT8) + self.steps * per_step * stream + at).prefetch()
        return stop

    def _finish_row(self, task: Task, row: Value, column: Value, sums: Tensor) -> None:
        k, width = self.k, self.tile.columns
        index, totals = k.unravel(task.first_row + row, self.result_rows), sums.pointer.load(width)
        self._warm(task, row + self.tile.rows, 1, column, width)
        if self.columns % width == 0:
            task.result[*index, Lanes(column, width)] = totals
            return
        with k.when(whole := column + width <= self.columns):
            task.result[*index, Lanes(column, width)] = totals
        with k.when(~whole), k.masked(k.first_lanes(k.index(self.columns) - column, width)):
            task.result[*index, Lanes(column, width)] = totals

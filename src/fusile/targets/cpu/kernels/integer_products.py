"""Integer matrix products and convolutions: the blocked product on words of four bytes, with a tile of dot products."""

from collections.abc import Sequence
from functools import cache

from fusile.ir.dtypes import INT32, INT64, UINT8
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.dots import WORD, Dot, add_dots
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, Kernel
from fusile.targets.cpu.codegen.memory import Pointer
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.integer_panels import NO_PLACE
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.products import as_matrices
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.tile import Piece, tile_for
from fusile.targets.cpu.quantized_ops import (
    BlockedIntegers,
    PackedIntegerConvolution,
    PackedIntegerMatMul,
    channels_first,
)


@kernel(PackedIntegerMatMul)
def integer_matmul(k: Kernel, op: PackedIntegerMatMul, result: Epilogue, a: Tensor, *panels: Tensor) -> None:
    lines, places = (each.at(0) for each in panels)
    _IntegerProduct(k, op, result, _as_words(a), lines, places).write()


@kernel(PackedIntegerConvolution)
def integer_convolution(k: Kernel, op: PackedIntegerConvolution, result: Epilogue, x: Tensor, *panels: Tensor) -> None:
    _IntegerProduct(
        k, op, *as_matrices(op, result, _as_words(x).permuted(channels_first(len(x.dims)))), *panels
    ).write()


def _as_words(x: Tensor) -> Tensor:
    dims, strides = (*x.dims[:-1], x.dims[-1] // WORD), (*(stride // WORD for stride in x.shape.strides[:-1]), 1)
    return Tensor(x.kernel, x.pointer.cast(INT32), Shape(INT32, dims, strides))


class _IntegerProduct(BlockedProduct):
    def __init__(
        self, k: Kernel, op: BlockedIntegers, result: Epilogue, a: Tensor, lines: Tensor, places: Tensor
    ) -> None:
        super().__init__(k, op, result, a, lines, len(lines.dims) - 3)
        self.places, self.inlines, self.may_be_one_row = places, False, False
        self.depth_shape = a.at(*[0] * (len(result.result.dims) - 1)).shape
        self.spill_offsets = k.scratch(INT64, places.dims[-1])
        # The layout decides on the runs that the tile walks. Only the chains that were proved safe may come of them.
        self.chain = op.chain if self.run == op.run or self.run % op.chain == op.run % op.chain == 0 else 1

    def _add_piece(self, task: Task, whole: Piece, panel: Value, done: Value, inlined: Value) -> None:
        """The spills go with the first piece."""
        k, count = self.k, self.k.var(0)
        with k.when(done.equals(0)), k.forever() as leave_if:
            place = self.places[*task.batch, panel, count.value]
            leave_if(place.equals(NO_PLACE))
            index = zip(k.unravel(k.index(place), self.depth_shape.dims), self.depth_shape.strides, strict=True)
            self.spill_offsets[(count.value,)] = sum((at * stride for at, stride in index), k.index(0))
            count.value += 1
        assert whole.ahead
        k.invoke(
            strip_routine(k.isa, self.chain),
            *(task.rows, self.offsets.pointer, self.sums.at(panel - task.first).pointer, done),
            *(whole.a, whole.panel, whole.depth, whole.taps, whole.tap_step, whole.ahead),
            *(count.value, self.spill_offsets.pointer, task.b.at(panel, self.depth).pointer),
        )


@cache
def strip_routine(isa: Isa, chain: int) -> Code:
    return _Strip(Function(isa), chain).code()


class _Strip:
    """Any number of rows times a `Piece` of one panel and its spills. The sums go to memory, or are added to it."""

    def __init__(self, k: Function, chain: int) -> None:
        self.k, self.chain, self.tile = k, chain, tile_for(k.isa, INT32)
        integer, pointer = k.integer_parameter, k.pointer_parameter
        self.rows, self.offsets, self.sums, self.adding = integer(), pointer(), pointer(INT32), integer()
        self.piece = Piece(pointer(INT32), pointer(INT32), integer(), integer(), integer())
        self.ahead = pointer(UINT8)
        self.spills, self.spill_offsets, self.spill_lines = integer(), pointer(), pointer(INT32)
        # Without a dot product of its own, a processor needs registers for the steps of one.
        self.height = self.tile.rows if Dot.of(k.isa) in (Dot.VNNI, Dot.ARM) else self.tile.rows // 2
        tiles = ((self.rows + (self.height - 1)) // self.height).at_least(1)
        self.pace = ((tiles + (chain * WORD * self.tile.columns - 1)) // tiles).at_most(CACHE_LINE)
        self.fetched = k.var(0)

    def code(self) -> Code:
        k, rest = self.k, self.rows % self.height
        with k.loop(self.rows - rest, step=self.height) as row:
            self._write_tile(row, self.height)
        for height in range(1, self.height):
            with k.when(rest.equals(height)):
                self._write_tile(self.rows - rest, height)
        return k.code()

    def _write_tile(self, first: Value, height: int) -> None:
        k, piece, (lanes, width) = self.k, self.piece, (self.tile.lanes, self.tile.columns)
        rows, columns = [piece.a + self.offsets[first + row] for row in range(height)], range(0, width, lanes)
        totals = [[k.var(k.constant(0, INT32).splat(lanes)) for _ in columns] for _ in rows]
        cells = [
            (self.sums + first * width + (row * width + column), total)
            for row, sums in enumerate(totals)
            for column, total in zip(columns, sums, strict=True)
        ]

        def add_lines(offset: Value, lines: Pointer, count: int) -> None:
            right = [[(lines + (step * width + column)).load(lanes) for step in range(count)] for column in columns]
            for row, sums in zip(rows, totals, strict=True):
                left: Sequence[Value] = [(row + offset)[step] for step in range(count)]
                for words, total in zip(right, sums, strict=True):
                    total.value = add_dots(total.value, list(zip(left, words, strict=True)))

        with k.when(self.adding > 0):
            for place, total in cells:
                total.value = place.load(lanes)
        depth = k.index(piece.depth)
        chained = depth - depth % self.chain
        with k.loop(piece.taps) as tap:
            offset, lines = tap * piece.tap_step, piece.panel + tap * depth * width
            with k.loop(chained, step=self.chain) as p:
                (self.ahead + self.fetched.value).prefetch()
                self.fetched.value += self.pace
                add_lines(offset + p, lines + p * width, self.chain)
            with k.loop(depth, start=chained) as p:
                add_lines(offset + p, lines + p * width, 1)
        with k.loop(self.spills) as spill:
            add_lines(self.spill_offsets[spill], self.spill_lines + spill * width, 1)
        for place, total in cells:
            place.store(total.value)

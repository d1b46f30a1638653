"""The Winograd kernel. A task transforms a block of tiles, multiplies, and transforms back, all in its own cache."""

from collections.abc import Sequence

from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product, static
from fusile.ir.dtypes import INT64, DType
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import CACHE_LINE, TASK_ELEMENTS, Kernel
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import Split
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.tile import Piece, call_tile, is_shallow, sum_tile, tile_for
from fusile.targets.cpu.ops.winograd import WinogradConvolution, transform_input, transform_output


@kernel(WinogradConvolution)
def winograd(k: Kernel, op: WinogradConvolution, result: Epilogue, x: Tensor, weights: Tensor) -> None:
    Winograd(k, op, result, x, weights, x.dtype).write()


class Winograd:
    transform_back = staticmethod(transform_output)

    def __init__(
        self, k: Kernel, op: WinogradConvolution, result: Epilogue, x: Tensor, weights: Tensor, transformed: DType
    ) -> None:
        self.k, self.op, self.result, self.x, self.weights = k, op, result, x, weights
        batch, _, self.height, self.width = result.result.dims
        self.span, self.lanes = op.size + 2, k.isa.lanes(x.dtype)
        self.grid = [batch, ceil_divide(self.height, op.size), ceil_divide(self.width, op.size)]
        blocks, fair = ceil_divide(product(self.grid), op.block_tiles), op.least_tasks
        blocks += -blocks % fair * minimum(blocks // fair, 1)  # once each thread has one, all get equally many
        self.blocks = Split(product(self.grid), blocks)
        groups, _, self.panels, self.depth, self.columns = weights.dims
        self.channels = self.depth * (weights.dtype.itemsize // transformed.itemsize)
        self.shares = Split(groups, minimum(groups, ceil_divide(op.least_tasks, maximum(self.blocks.blocks, 1))))
        self.inputs = self._by_place(transformed, self.blocks.longest, self.channels)
        self.sums = self._by_place(weights.dtype, self.panels, self.blocks.longest, self.columns)

    def _by_place(self, dtype: DType, *dims: Size) -> Tensor:
        """Scratch for each place in a tile. The places lie an odd number of lines apart, to spread over the cache."""
        line = CACHE_LINE // dtype.itemsize
        stride = (ceil_divide(product(dims), 2 * line) * 2 + 1) * line
        memory = self.k.scratch(dtype, self.span**2, stride)
        return memory.viewed(Shape(memory.dtype, (self.span**2, *dims), (stride, *Shape(memory.dtype, dims).strides)))

    def write(self) -> None:
        k = self.k
        offsets, step = k.scratch(INT64, self.blocks.longest), self.x.shape.strides[1]
        zeros = k.scratch(self.x.dtype, self.channels * step).viewed(Shape(self.x.dtype, [self.channels], [step]))
        with k.parallel([self.blocks.blocks, self.shares.blocks], TASK_ELEMENTS) as (block, share):
            first, last = self.blocks.bounds(block)
            for channels in k.vector_loop(self.channels, self.lanes):
                zeros[(channels,)] = self._padding()
            with k.loop(last - first) as tile:
                offsets[(tile,)] = tile * self.depth
                self._transform_in(tile, k.unravel(first + tile, self.grid), zeros)
            start, stop = self.shares.bounds(share)
            with k.loop(stop, start=start) as group:
                with k.nest([self.span**2, self.panels]) as (place, panel):
                    right, ahead = (self.weights.at(group, place, panel + step).pointer for step in (0, 1))
                    piece = Piece(self.inputs.at(place).pointer.cast(right.dtype), right, self.depth, ahead=ahead)
                    self._multiply(piece, last - first, offsets, self.sums.at(place, panel))
                with k.loop(last - first) as tile:
                    self._transform_out(tile, k.unravel(first + tile, self.grid), group)

    def _padding(self) -> Value:
        return self.k.constant(0, self.x.dtype)

    def _unscaled(self, total: Value) -> Value:
        return total

    def _multiply(self, whole: Piece, rows: Value, offsets: Tensor, sums: Tensor) -> None:
        k, tile = self.k, tile_for(self.k.isa, self.x.dtype)
        tiles, inlined = (rows + (tile.rows - 1)) // tile.rows, k.index(0)
        piece = whole.shared_among(tiles)
        if is_shallow(self.channels):
            with k.loop(inlined := rows // tile.rows) as at:
                lines = [at * tile.rows + step for step in range(tile.rows)]
                for line, totals in zip(
                    lines, sum_tile(piece(at), [line * self.channels for line in lines], tile.vectors), strict=True
                ):
                    for vector, total in enumerate(totals):
                        sums[line, Lanes(k.index(vector * tile.lanes), tile.lanes)] = total
        with k.loop(tiles, start=inlined) as at:
            row = at * tile.rows
            call_tile(k, piece(at), (rows - row).at_most(tile.rows), offsets.at(row), sums.at(row))

    def _transform_in(self, tile: Value, index: Sequence[Value], zeros: Tensor) -> None:
        k, span, (image, *corner) = self.k, self.span, index
        pixels = k.scratch(INT64, span, span)  # their addresses, or that of zeros for the padding
        with k.nest([span, span]) as place:
            y, x = (at * self.op.size + step - pad for at, step, pad in zip(corner, place, self.op.pads, strict=False))
            pixels.at(*place).pointer.store_pointer(zeros.pointer)
            with k.when((y >= 0) & (y < self.x.dims[2]) & (x >= 0) & (x < self.x.dims[3])):
                pixels.at(*place).pointer.store_pointer(self.x.at(image, 0, y, x).pointer)
        for channels in k.vector_loop(self.channels, k.isa.vector_bytes // self.inputs.dtype.itemsize):
            columns = []
            for j in range(span):
                addresses = (pixels.at(i, j).pointer.load_pointer(zeros.dtype) for i in range(span))
                column = (Tensor(k, address, zeros.shape)[(channels,)] for address in addresses)
                columns.append(transform_input([pixel.convert(self.inputs.dtype) for pixel in column]))
            for i, row in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(transform_input(row)):
                    self.inputs[i * span + j, tile, channels] = value

    def _transform_out(self, tile: Value, index: Sequence[Value], group: Value) -> None:
        k, size, span, (image, *corner) = self.k, self.op.size, self.span, index
        top, left = (at * size for at in corner)
        halfway, whole = k.scratch(self.sums.dtype, size, span, self.lanes), Lanes(k.index(0), self.lanes)
        start, count = group * (self.panels * self.columns), static(self.panels * self.columns)
        for filters in k.vector_loop(self.op.filters, self.lanes, start, (start + count).at_most(self.op.filters)):
            panel, column = k.unravel(filters.start - start, [self.panels, self.columns])
            with k.masked(None):
                for j in range(span):
                    sums = [self.sums[i * span + j, panel, tile, Lanes(column, self.lanes)] for i in range(span)]
                    for i, value in enumerate(self.transform_back(sums)):
                        halfway[i, j, whole] = value
            with k.loop((k.index(self.height) - top).at_most(size)) as line:
                with k.masked(None):
                    row = self.transform_back([halfway[line, j, whole] for j in range(span)])
                for j, value in enumerate(row):
                    with k.when(left + j < self.width):
                        self.result[image, filters, top + line, left + j] = self._unscaled(value)

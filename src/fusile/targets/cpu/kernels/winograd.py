"""The Winograd kernel. A task transforms a block of tiles, multiplies, and transforms back, all in its own cache."""

from collections.abc import Sequence

from fusile.ir.dims import Size, ceil_divide, maximum, minimum, product, static
from fusile.ir.dtypes import BOOL, INT64, DType
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import TASK_ELEMENTS, Kernel, spread_stride
from fusile.targets.cpu.codegen.tensor import Lanes, Tensor
from fusile.targets.cpu.codegen.value import Operand, Value
from fusile.targets.cpu.kernels.blocked import Split
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.microkernels.routines import Piece, call_strip, is_shallow, sum_tile
from fusile.targets.cpu.ops.winograd import WinogradConvolution, transform_input, transform_output


@kernel(WinogradConvolution)
def winograd(k: Kernel, op: WinogradConvolution, result: Epilogue, x: Tensor, weights: Tensor) -> None:
    Winograd(k, op, result, x, weights, x.dtype).write()


class Winograd:
    """A tile's places form a square, `across` the last transformed axis and `down` the other, if there is one."""

    transform_back = staticmethod(transform_output)

    def __init__(
        self, k: Kernel, op: WinogradConvolution, result: Epilogue, x: Tensor, weights: Tensor, transformed: DType
    ) -> None:
        self.k, self.op, self.result, self.x, self.weights = k, op, result, x, weights
        self.micro, self.axes = op.microkernel_on(k.isa, transformed), op.axes
        batch, _, *self.lengths = result.result.dims
        *others, self.across = (at for at, axis in enumerate(self.axes) if axis.size > 1)
        self.down = others[0] if others else None
        self.spans = [self.axes[others[0]].span if others else 1, self.axes[self.across].span]
        self.grid = [batch, *(axis.tiles(length) for axis, length in zip(self.axes, self.lengths, strict=True))]
        blocks, fair = ceil_divide(product(self.grid), op.block_tiles), op.least_tasks
        blocks += -blocks % fair * minimum(blocks // fair, 1)  # once each thread has one, all get equally many
        self.blocks = Split(product(self.grid), blocks)
        _, sets, self.places, self.panels, lines, _ = weights.dims
        self.channels, self.filters = x.dims[1] // op.groups, op.filters // op.groups
        self.depth = lines * self.micro.per_word
        self.shares = Split(sets, minimum(sets, ceil_divide(op.least_tasks, maximum(op.groups * blocks, 1))))
        self.inputs = self._by_place(transformed, self.blocks.longest, self.depth)
        self.sums = self._by_place(self.micro.sums, self.panels, self.blocks.longest, self.micro.columns)

    def _by_place(self, dtype: DType, *dims: Size) -> Tensor:
        """Scratch for each place in a tile."""
        stride = spread_stride(product(dims), dtype)
        memory = self.k.scratch(dtype, self.places, stride)
        return memory.viewed(Shape(memory.dtype, (self.places, *dims), (stride, *Shape(memory.dtype, dims).strides)))

    def write(self) -> None:
        k, groups = self.k, self.op.groups
        offsets, step = k.scratch(INT64, self.blocks.longest), self.x.shape.strides[1]
        zeros = k.scratch(self.x.dtype, self.channels * step).viewed(Shape(self.x.dtype, [self.channels], [step]))
        with k.parallel([self.blocks.blocks, groups, self.shares.blocks], TASK_ELEMENTS) as (block, group, share):
            first, last = self.blocks.bounds(block)
            x = self.x.part(1, group * self.channels, self.channels)
            result = self.result.map(lambda y: y.part(1, group * self.filters, self.filters))
            for channels in k.vector_loop(self.channels, self.micro.lanes):
                zeros[(channels,)] = self._padding()
            with k.loop(last - first) as tile:
                offsets[(tile,)] = tile * self.depth
                self._transform_in(x, tile, k.unravel(first + tile, self.grid), zeros)
            start, stop = self.shares.bounds(share)
            with k.loop(stop, start=start) as number:
                with k.nest([self.places, self.panels]) as (place, panel):
                    right, ahead = (self.weights.at(group, number, place, panel + step).pointer for step in (0, 1))
                    piece = Piece(self.inputs.at(place).pointer, right, self.depth, ahead=ahead)
                    self._multiply(piece, last - first, offsets, self.sums.at(place, panel))
                with k.loop(last - first) as tile:
                    self._transform_out(result, tile, k.unravel(first + tile, self.grid), number)

    def _padding(self) -> Value:
        return self.k.constant(0, self.x.dtype)

    def _unscaled(self, total: Value) -> Value:
        return total

    def _steps(self, down: Operand, across: Operand) -> list[Operand]:
        """A place in the square, as a step on each axis."""
        return [{self.down: down, self.across: across}.get(at, 0) for at in range(len(self.axes))]

    def _multiply(self, whole: Piece, rows: Value, offsets: Tensor, sums: Tensor) -> None:
        k, micro, inlined = self.k, self.micro, self.k.index(0)
        if is_shallow(micro, self.depth):
            piece, inlined = whole.shared_among(micro, rows), rows - rows % micro.rows
            with k.loop(rows // micro.rows) as at:
                lines = [at * micro.rows + step for step in range(micro.rows)]
                tile = sum_tile(micro, piece(at), [line * self.depth for line in lines], micro.vectors)
                for line, totals in zip(lines, tile, strict=True):
                    for vector, total in enumerate(totals):
                        sums[line, Lanes(k.index(vector * micro.lanes), micro.lanes)] = total
            whole = piece(rows // micro.rows)
        with k.when(inlined < rows):
            call_strip(micro, whole, rows - inlined, offsets.at(inlined).pointer, sums.at(inlined).pointer)

    def _transform_in(self, x: Tensor, tile: Value, index: Sequence[Value], zeros: Tensor) -> None:
        k, (height, width) = self.k, self.spans
        pixels = k.scratch(INT64, height, width)  # their addresses, or that of zeros for the padding
        with k.loop(self.depth // self.channels) as chunk:
            self._locate(x, pixels, index, k.unravel(chunk, [axis.chunks for axis in self.axes]), zeros)
            for channels in k.vector_loop(self.channels, k.isa.vector_bytes // self.inputs.dtype.itemsize):
                columns = []
                for j in range(width):
                    addresses = (pixels.at(i, j).pointer.load_pointer(zeros.dtype) for i in range(height))
                    column = (Tensor(k, address, zeros.shape)[(channels,)] for address in addresses)
                    columns.append(transform_input([pixel.convert(self.inputs.dtype) for pixel in column]))
                for i, row in enumerate(zip(*columns, strict=True)):
                    for j, value in enumerate(transform_input(row)):
                        self.inputs[i * width + j, tile, channels + chunk * self.channels] = value

    def _locate(
        self, x: Tensor, pixels: Tensor, index: Sequence[Value], chunks: Sequence[Value], zeros: Tensor
    ) -> None:
        k, (image, *corner) = self.k, index
        with k.nest(self.spans) as place:
            inside, pixel = k.constant(True, BOOL), []
            for at, (axis, step) in enumerate(zip(self.axes, self._steps(*place), strict=True)):
                pixel.append(axis.source(corner[at], chunks[at], step) - self.op.pads[at])
                inside &= (pixel[at] >= 0) & (pixel[at] < x.dims[2 + at])
            pixels.at(*place).pointer.store_pointer(zeros.pointer)
            with k.when(inside):
                pixels.at(*place).pointer.store_pointer(x.at(image, 0, *pixel).pointer)

    def _transform_out(self, result: Epilogue, tile: Value, index: Sequence[Value], number: Value) -> None:
        k, micro, (height, width), (image, *corner) = self.k, self.micro, self.spans, index
        lines: Operand = 1
        if self.down is not None:
            axis = self.axes[self.down]
            left = (k.index(self.lengths[self.down]) - axis.result(corner[self.down], 0)).at_least(0)
            lines = ((left + (axis.gap - 1)) // axis.gap).at_most(axis.size)
        halfway, whole = k.scratch(micro.sums, height, width, micro.lanes), Lanes(k.index(0), micro.lanes)
        start, count = number * (self.panels * micro.columns), static(self.panels * micro.columns)
        for filters in k.vector_loop(self.filters, micro.lanes, start, (start + count).at_most(self.filters)):
            panel, column = k.unravel(filters.start - start, [self.panels, micro.columns])
            with k.masked(None):
                for j in range(width):
                    sums = [self.sums[i * width + j, panel, tile, Lanes(column, micro.lanes)] for i in range(height)]
                    for i, value in enumerate(self.transform_back(sums)):
                        halfway[i, j, whole] = value
            with k.loop(lines) as line:
                with k.masked(None):
                    row = self.transform_back([halfway[line, j, whole] for j in range(width)])
                for j, value in enumerate(row):
                    steps = zip(self.axes, corner, self._steps(line, j), strict=True)
                    pixel = [axis.result(at, step) for axis, at, step in steps]
                    with k.when(pixel[self.across] < self.lengths[self.across]):
                        result[image, filters, *pixel] = self._unscaled(value)

"""Integer matrix products and convolutions: the blocked product, with the lines that spill from its panels."""

from dataclasses import replace

from fusile.ir.dtypes import INT16, INT64
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Task
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.matrix_unit import MatrixUnitProduct
from fusile.targets.cpu.kernels.products import as_matrices
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.winograd import Winograd
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.microkernels.routines import Piece, Spills
from fusile.targets.cpu.ops.integer_panels import NO_PLACE
from fusile.targets.cpu.ops.integer_winograd import IntegerWinograd, transform_output, unscaled
from fusile.targets.cpu.ops.packed_quantized import (
    BlockedIntegers,
    PackedIntegerConvolution,
    PackedIntegerMatMul,
)


@kernel(PackedIntegerMatMul)
def integer_matmul(k: Kernel, op: PackedIntegerMatMul, result: Epilogue, a: Tensor, *panels: Tensor) -> None:
    lines, places = (each.at(0) for each in panels)
    _write(k, op, result, a, lines, places)


@kernel(PackedIntegerConvolution)
def integer_convolution(k: Kernel, op: PackedIntegerConvolution, result: Epilogue, x: Tensor, *panels: Tensor) -> None:
    _write(k, op, *as_matrices(op, result, x), *panels)


def _write(k: Kernel, op: BlockedIntegers, result: Epilogue, a: Tensor, lines: Tensor, places: Tensor) -> None:
    if op.on_matrix_unit:  # whose plans are only for weights that do not spill
        MatrixUnitProduct(k, op, result, a, lines, len(lines.dims) - 3).write()
    else:
        _IntegerProduct(k, op, result, a, lines, places).write()


class _IntegerProduct(BlockedProduct):
    def __init__(
        self, k: Kernel, op: BlockedIntegers, result: Epilogue, a: Tensor, lines: Tensor, places: Tensor
    ) -> None:
        super().__init__(k, op, result, a, lines, len(lines.dims) - 3)
        self.places, self.may_be_one_row = places, False
        self.depth_shape = a.at(*[0] * (len(result.result.dims) - 1)).shape
        self.spill_offsets = k.scratch(INT64, places.dims[-1])
        # The layout decides on the runs that the microkernel walks. Only chains that were proved safe may come of them.
        run = self.run // WORD
        if self.tile.saturates and (run == op.run or run % op.chain == op.run % op.chain == 0):
            self.tile = replace(self.tile, chain=op.chain)

    def _add_piece(self, task: Task, piece: Piece, panel: Value, done: Value, inlined: Value) -> None:
        """The spills go with the first piece."""
        k, count = self.k, self.k.var(0)
        with k.when(done.equals(0)), k.forever() as leave_if:
            place = self.places[*task.batch, panel, count.value]
            leave_if(place.equals(NO_PLACE))
            index = zip(k.unravel(k.index(place) * WORD, self.depth_shape.dims), self.depth_shape.strides, strict=True)
            self.spill_offsets[(count.value,)] = sum((at * stride for at, stride in index), k.index(0))
            count.value += 1
        spills = Spills(count.value, self.spill_offsets.pointer, task.b.at(panel, self.depth // WORD).pointer)
        super()._add_piece(task, replace(piece, spills=spills), panel, done, inlined)


@kernel(IntegerWinograd)
def winograd(k: Kernel, op: IntegerWinograd, result: Epilogue, x: Tensor, weights: Tensor, padding: Tensor) -> None:
    _IntegerWinograd(k, op, result, x, weights, padding).write()


class _IntegerWinograd(Winograd):
    transform_back = staticmethod(transform_output)

    def __init__(
        self, k: Kernel, op: IntegerWinograd, result: Epilogue, x: Tensor, weights: Tensor, padding: Tensor
    ) -> None:
        super().__init__(k, op, result, x, weights, INT16)
        self.padding = padding

    def _padding(self) -> Value:
        return self.padding[()]

    def _unscaled(self, total: Value) -> Value:
        result: Value = unscaled(total)
        return result

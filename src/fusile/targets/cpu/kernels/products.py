"""Matrix products and convolutions, as views that the blocked product can walk."""

from fusile.ir.dims import Size
from fusile.ir.shape import Shape
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.blocked import BlockedProduct
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed import BlockedMatMul, PackedConvolution, PackedMatMul


@kernel(BlockedMatMul)
def matmul(k: Kernel, op: BlockedMatMul, result: Epilogue, a: Tensor, b: Tensor) -> None:
    """Axes along which the right matrix stays the same join the rows."""
    *stack, rows, _ = result.result.dims
    own = b.dims[-3 if isinstance(op, PackedMatMul) else -2 :]
    a = a.broadcast_to((*stack, rows, a.dims[-1]))
    if op.repeat != 1:
        a, result = _split(a, op.repeat), result.map(lambda x: _split(x, op.repeat))
        b = b.broadcast_to((*a.dims[:-3], *own))
        stack = list(a.dims[:-3])
    else:
        b = b.broadcast_to((*stack, *own))
    batch = [axis for axis in range(len(stack)) if b.shape.strides[axis] != 0]
    order = [*batch, *(axis for axis in range(len(a.dims)) if axis not in batch)]
    b = b.permuted([*batch, *range(-len(own), 0)])
    BlockedProduct(k, op, result.map(lambda x: x.permuted(order)), a.permuted(order), b, len(batch)).write()


def _split(x: Tensor, repeat: Size) -> Tensor:
    """The third last axis as groups of `repeat`."""
    (*dims, heads, rows, columns), (*strides, head, row, column) = x.dims, x.shape.strides
    dims, strides = [*dims, heads // repeat, repeat, rows, columns], [*strides, head * repeat, head, row, column]
    return x.viewed(Shape(x.dtype, dims, strides))


@kernel(PackedConvolution)
def convolution(k: Kernel, op: PackedConvolution, result: Epilogue, x: Tensor, panels: Tensor) -> None:
    BlockedProduct(k, op, *as_matrices(op, result, x), panels, 1).write()


def as_matrices(op: PackedConvolution, result: Epilogue, x: Tensor) -> tuple[Epilogue, Tensor]:
    """The windows are a strided view of the padded input: for each group a row for each pixel, with no copy."""
    batch, filters, *positions = result.result.dims
    to_next, to_channel, *steps = x.shape.strides
    channels = x.dims[1] // op.groups
    moves = [step * stride for step, stride in zip(steps, op.strides, strict=True)]
    gaps = [step * dilation for step, dilation in zip(steps, op.dilations, strict=True)]
    dims = (op.groups, batch, *positions)
    windows = Shape(x.dtype, (*dims, *op.window, channels), (to_channel * channels, to_next, *moves, *gaps, to_channel))

    def by_group(y: Tensor) -> Tensor:
        image, channel, *pixel = y.shape.strides
        share = filters // op.groups
        return y.viewed(Shape(y.dtype, (*dims, share), (channel * share, image, *pixel, channel)))

    return result.map(by_group), x.viewed(windows)

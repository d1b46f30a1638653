"""Kernels that pick and count elements."""

from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64
from fusile.ops.indexing import Gather, Iota
from fusile.ops.sizes import Sizes
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor, as_value
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel


def checked_index(k: Kernel, index: Value, size: Size, from_end: bool = True) -> Value:
    """An index from the user's data, counted from the front. One that is out of range ends the call."""
    index = index.convert(INT64)
    k.fail_if((index < (-size if from_end else 0)) | (index >= size))
    return (index < 0).select(index + size, index)


@kernel(Gather)
def gather(k: Kernel, op: Gather, result: Tensor, data: Tensor, indices: Tensor) -> None:
    end = op.axis + len(indices.dims)
    for at in k.elements(result):
        picked = checked_index(k, indices[at[op.axis : end]], data.dims[op.axis])
        result[at] = data[*at[: op.axis], picked, *at[end:]]


@kernel(Iota)
def iota(k: Kernel, op: Iota, result: Tensor) -> None:
    for at in k.elements(result):
        result[at] = as_value(k, at[0])


@kernel(Sizes)
def sizes(k: Kernel, op: Sizes, result: Tensor) -> None:
    for at, size in enumerate(op.values):
        result[(at,)] = k.index(size)

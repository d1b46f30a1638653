"""Kernels that pick and count elements."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusile.ir.dims import Size, at_most, maximum
from fusile.ir.dtypes import INT64
from fusile.ir.shape import Dims
from fusile.ops.indexing import Gather, Iota
from fusile.ops.sizes import Sizes
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Index, Tensor, as_value
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.lookup import CheckIndices


def checked_index(k: Kernel, index: Value, size: Size, from_end: bool = True) -> Value:
    """An index from the user's data, counted from the front. One that is out of range ends the call."""
    index = index.convert(INT64)
    k.fail_if((index < (-size if from_end else 0)) | (index >= size))
    return (index < 0).select(index + size, index)


@contextmanager
def checking_unused(k: Kernel, points: Dims, row: Size, check: Callable[[list[Value]], object]) -> Iterator[None]:
    """Around a kernel that moves `row` elements for each of the `points`. If that is none, one task only checks."""
    if at_most(1, row):
        yield
        return
    with k.when(k.index(row).equals(0)):
        with k.nest(points) as point:
            check(point)
        k.finish_with()
    yield
    k.tasks = maximum(k.tasks, 1 - row)


@kernel(Gather)
def gather(k: Kernel, op: Gather, result: Tensor, data: Tensor, indices: Tensor) -> None:
    def picked(point: Sequence[Index]) -> Value:
        return checked_index(k, indices[point], data.dims[op.axis])

    end = op.axis + len(indices.dims)
    with checking_unused(k, indices.dims, data.shape.resized(op.axis, 1).elements, picked):
        for at in k.elements(result):
            result[at] = data[*at[: op.axis], picked(at[op.axis : end]), *at[end:]]


@kernel(CheckIndices)
def check(k: Kernel, op: CheckIndices, result: Tensor, indices: Tensor) -> None:
    for at in k.elements(result):
        result[at] = checked_index(k, indices[at], op.size)


@kernel(Iota)
def iota(k: Kernel, op: Iota, result: Tensor) -> None:
    for at in k.elements(result):
        result[at] = as_value(k, at[0])


@kernel(Sizes)
def sizes(k: Kernel, op: Sizes, result: Tensor) -> None:
    for at, size in enumerate(op.values):
        result[(at,)] = k.index(size)

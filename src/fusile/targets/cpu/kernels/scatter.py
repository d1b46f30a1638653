"""Kernels that read and write at coordinates."""

from collections.abc import Iterator, Sequence
from functools import partial

from fusile.ir.dims import product
from fusile.ops.scatter import COMBINATIONS, Pick, Scatter, point_dims
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Index, Tensor, regrouped
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.gather import checked_index, checking_unused
from fusile.targets.cpu.kernels.pointwise import combine
from fusile.targets.cpu.kernels.registry import kernel


def _place(
    k: Kernel, data: Tensor, coordinates: Sequence[Tensor], point: Sequence[Index], from_end: bool
) -> list[Value]:
    """The checked index on the data's leading axes."""
    dims = point_dims([coordinate.shape for coordinate in coordinates])
    return [
        checked_index(k, coordinate.broadcast_to(dims)[point], size, from_end)
        for coordinate, size in zip(coordinates, data.dims, strict=False)
    ]


@kernel(Pick)
def pick(k: Kernel, op: Pick, result: Tensor, data: Tensor, *coordinates: Tensor) -> None:
    depth = max(len(coordinate.dims) for coordinate in coordinates)
    place = partial(_place, k, data, coordinates, from_end=op.from_end)
    with checking_unused(k, result.dims[:depth], product(result.dims[depth:]), place):
        for at in k.elements(result, cost=len(coordinates)):
            result[at] = data[*place(at[:depth]), *at[depth:]]


@kernel(Scatter)
def scatter(k: Kernel, op: Scatter, result: Tensor, data: Tensor, updates: Tensor, *coordinates: Tensor) -> None:
    """A single task, because any two updates may meet."""
    with k.when(~result.pointer.equals(data.pointer)):  # in place, the data is there already
        for target, source, at in _in_step(k, result, data):
            target[at] = source[at]
    with k.nest(point_dims([coordinate.shape for coordinate in coordinates])) as point:
        place = _place(k, data, coordinates, point, op.from_end)
        for target, source, at in _in_step(k, result.at(*place), updates.at(*point)):
            target[at] = combine(COMBINATIONS[op.combine], target[at], source[at]) if op.combine else source[at]


def _in_step(k: Kernel, target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor, list[Index]]]:
    """Walks two tensors of one size within the present task, through views with as few axes as will do."""
    (target, source), (dims,) = regrouped([target, source], target.shape.order)
    if not dims:
        yield target, source, []
        return
    with k.nest(dims[:-1]) as row:
        for at in k.vector_loop(dims[-1], k.lanes_for(dims[-1], target.dtype)):
            yield target, source, [*row, at]

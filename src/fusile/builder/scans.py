"""A scan: one body that takes a step for each row of some tensors."""

from collections.abc import Sequence
from functools import partial

from fusile.builder.context import Context
from fusile.builder.subgraph import Inner, Subgraph
from fusile.builder.value import Value, constant
from fusile.errors import FusileError
from fusile.ir.dims import Dim
from fusile.ir.dtypes import STRING
from fusile.ir.guards import Guard
from fusile.ir.shape import Shape, TupleShape
from fusile.ops.control import Scan


def no_rows(row: Shape) -> Value:
    """An empty stack of rows like this. An unnamed dimension has size 0."""
    dims = [0 if dim == Dim() else dim for dim in row.dims]
    return constant("" if row.dtype == STRING else 0, row.dtype).broadcast(0, *dims)


def step_shapes(states: Sequence[Value], scanned: Sequence[Value]) -> list[Shape]:
    """Of the body's inputs."""
    return [*(state.shape for state in states), *(Shape(x.dtype, x.dims[1:]) for x in scanned)]


def close_scan(
    context: Context,
    body: Subgraph[Inner],
    results: Sequence[Value],
    states: Sequence[Value],
    scanned: Sequence[Value],
    label: str = "",
) -> list[Value]:
    """The last states, and the stacked rows. The body's `results` are the next states and one row of each."""
    updated = [_like_state(body.site, new, old.shape) for old, new in zip(states, results, strict=False)]
    rows = body.finish([*updated, *results[len(states) :]])[len(states) :]
    shapes = [*(state.shape for state in states), *(Shape(row.dtype, [scanned[0].dims[0], *row.dims]) for row in rows)]
    op = partial(Scan, body.module, len(states), len(rows), len(scanned), label=label)
    return context.declare(op, TupleShape(*shapes), *states, *map(no_rows, rows), *scanned, *body.captures).parts


def _like_state(context: Context, value: Value, state: Shape) -> Value:
    if (value.dtype, value.rank) != (state.dtype, state.rank):
        raise FusileError(f"a state changes from {state} to {value.shape}")
    for new, old in zip(value.dims, state.dims, strict=True):
        context.assume(Guard(new, "==", old, "a state's size changes from {1} to {0}"))
    return value.reshape(*state.dims)

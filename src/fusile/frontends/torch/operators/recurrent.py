"""Stacks of recurrent layers."""

from collections.abc import Callable, Sequence
from functools import partial

from fusile.builder.precision import widened
from fusile.builder.recurrent import RecurrentLayer
from fusile.builder.recurrent_cells import Cell, Gru, Lstm, Simple, chunks
from fusile.builder.value import Value, apply, concat
from fusile.errors import FusileError
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Site
from fusile.ops.pointwise import Relu, Sigmoid, Tanh

_SIGMOID, _TANH, _RELU = (partial(apply, op) for op in (Sigmoid(), Tanh(), Relu()))

MakeCell = Callable[[Value, Value, Value], tuple[Cell, Value]]
"""From the recurrence and the two biases, the cell and the bias of the projected input."""


def _simple(
    activation: Callable[[Value], Value], recurrence: Value, own: Value, recurrent: Value
) -> tuple[Cell, Value]:
    return Simple(recurrence, [activation]), own + recurrent


def _lstm(recurrence: Value, own: Value, recurrent: Value) -> tuple[Cell, Value]:
    return Lstm(recurrence, [_SIGMOID, _TANH, _TANH]), own + recurrent


def _gru(recurrence: Value, own: Value, recurrent: Value) -> tuple[Cell, Value]:
    *early, late = chunks(recurrent, 3)
    return Gru(recurrence, [_SIGMOID, _TANH], late), own + concat([*early, late.like(0).broadcast(*late.dims)], -1)


def _stacked(directions: Sequence[Value], gates: Sequence[int]) -> Value:
    """[direction, rows, gates * width] from PyTorch's transposed matrices or its vectors."""
    columns = (widened(each.transpose(1, 0) if each.rank == 2 else each.unsqueeze(0)) for each in directions)
    parts = chunks(concat((each.unsqueeze(0) for each in columns), 0), len(gates))
    return concat((parts[gate] for gate in gates), -1)


def _stack(
    make_cell: MakeCell,
    gates: Sequence[int],
    site: Site,
    x: Value,
    initial: Value | tuple[Value, ...],
    parameters: tuple[Value, ...],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """`gates` are PyTorch's numbers for the cell's."""
    backward, kinds = (False, True)[: 1 + bidirectional], 4 if has_biases else 2
    if (dropout and train) or len(parameters) != layers * len(backward) * kinds:
        raise FusileError("it has dropout or projections")
    starts = [chunks(widened(each), layers, 0) for each in (initial if isinstance(initial, tuple) else [initial])]
    x, finals, count = widened(x.transpose(1, 0, 2) if batch_first else x), [], len(parameters) // layers
    for layer, states in enumerate(zip(*starts, strict=True)):
        own = parameters[layer * count :][:count]
        weights, recurrence, *biases = (_stacked(own[kind::kinds], gates) for kind in range(kinds))
        cell, bias = make_cell(recurrence, *biases or [x.like(0).broadcast(len(backward), 1, weights.dims[2])] * 2)
        *lasts, hidden = RecurrentLayer(cell, weights, bias, backward).run(site, x, states)
        x = hidden.transpose(0, 2, 1, 3).reshape(*x.dims[:2], len(backward) * hidden.dims[3])
        finals.append(lasts)
    return [x.transpose(1, 0, 2) if batch_first else x, *(concat(kind, 0) for kind in zip(*finals, strict=True))]


imports("lstm.input")(partial(_stack, _lstm, (0, 3, 1, 2)))
imports("gru.input")(partial(_stack, _gru, (1, 0, 2)))
imports("rnn_tanh.input")(partial(_stack, partial(_simple, _TANH), (0,)))
imports("rnn_relu.input")(partial(_stack, partial(_simple, _RELU), (0,)))

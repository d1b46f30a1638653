"""RNN, GRU and LSTM: one matmul projects all inputs, and one scan takes the steps of both directions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.builder.value import Value, apply, concat, iota, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.recurrent_cells import Cell, CoupledLstm, Gru, Lstm, Simple, activation, chunks
from fusile.frontends.onnx.operators.scans import closed_scan
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, working_type
from fusile.ir.guards import Guard
from fusile.ops.quantize import DequantizeLinear

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _by_direction(x: Value, count: int) -> list[Value]:
    return [part.squeeze(0) for part in chunks(x, count, axis=0)]


def _expect(site: Site, name: str, value: Value, *dims: Size) -> Value:
    """`value`, which must have these dimensions, in the type that the cells compute in."""
    if value.rank != len(dims):
        raise FusileError(f"its input {name} must have the shape {list(dims)}, not {list(value.dims)}")
    for axis, (actual, wanted) in enumerate(zip(value.dims, dims, strict=True)):
        site.assume(Guard(actual, "==", wanted, f"axis {axis} of its input {name} has size {{}} instead of {{}}"))
    return value.reshape(*dims).astype(working_type(value.dtype))


@dataclass
class _Layer:
    """A node's attributes."""

    site: Site
    cell: type[Cell]
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()

    @property
    def backward(self) -> tuple[bool, ...]:
        if self.direction not in _BACKWARD:
            raise FusileError(f"the direction must be one of {list(_BACKWARD)}, not {self.direction!r}")
        return _BACKWARD[self.direction]

    def width(self, recurrence: Value) -> Size:
        return self.hidden_size or recurrence.dims[-1]

    def vectors(self, name: str, value: Value, length: Size) -> Value:
        return _expect(self.site, name, value, len(self.backward), length)

    def biases(self, both: Value | None, recurrence: Value) -> list[Value]:
        """Those of the input and those of the recurrence."""
        length = 2 * self.cell.gates * self.width(recurrence)
        both = both or recurrence.like(0).broadcast(len(self.backward), length)
        return chunks(self.vectors("B", both, length), 2)

    def run(
        self,
        x: Value,
        weights: Value,
        recurrence: Value,
        bias: Value,
        lengths: Value | None,
        initial: Sequence[Value | None],
        extra: Value | None = None,
    ) -> list[Value | None]:
        """All hidden states, and then the last of each kind of state."""
        if x.rank != 3:
            raise FusileError(f"its input X must have rank 3, unlike {x.shape}")
        x = self._time_first(x)
        (steps, batch, features), width, directions = x.dims, self.width(recurrence), len(self.backward)
        units = self.cell.gates * width
        weights = _expect(self.site, "W", weights, directions, units, features).reshape(directions * units, features)
        recurrence = _expect(self.site, "R", recurrence, directions, units, width)
        projected = x.astype(working_type(x.dtype)) @ weights.transpose(1, 0) + bias.reshape(directions * units)

        zeros = projected.like(0).broadcast(directions, batch, width)
        starts = [
            _expect(self.site, name, self._time_first(given), *zeros.dims) if given else zeros
            for name, given in zip(("initial_h", "initial_c"), initial, strict=False)
        ]
        states = [_by_direction(start, directions) for start in starts]
        scanned = [chunks(projected, directions)]
        if lengths:
            lengths = _expect(self.site, "sequence_lens", lengths, batch).astype(INT64).unsqueeze(1)
            scanned.append([iota(steps).reshape(steps, 1, 1) < lengths] * directions)

        lasts, rows = self._scan(states, scanned, recurrence, extra)
        finals = [concat([last.unsqueeze(0) for last in kind], 0) for kind in lasts]
        finals = [self._time_first(where(lengths > 0, last, 0) if lengths else last).astype(x.dtype) for last in finals]
        if not rows:
            return [None, *finals]
        hidden = concat([row.unsqueeze(1) for row in self._in_own_time(rows)], 1).astype(x.dtype)
        return [hidden.move_axis(2, 0) if self.layout else hidden, *finals]

    def _time_first(self, x: Value) -> Value:
        return x.transpose(1, 0, 2) if self.layout else x

    def _in_own_time(self, values: Sequence[Value]) -> list[Value]:
        return [x.reverse(0) if backward else x for x, backward in zip(values, self.backward, strict=True)]

    def _scan(
        self, states: list[list[Value]], scanned: list[list[Value]], recurrence: Value, extra: Value | None
    ) -> tuple[list[list[Value]], list[Value]]:
        """The last states and the stacked hidden ones. Each inner list has an entry for each direction."""
        directions = len(self.backward)
        carried = [state for kind in states for state in kind]
        inputs = [x for kind in scanned for x in self._in_own_time(kind)]

        def step(values: Sequence[Value], capture: Callable[[Value], Value]) -> list[Value]:
            cells = self._cells(capture(recurrence), extra and capture(extra))
            results = [self._masked_step(cell, values[at::directions], len(states)) for at, cell in enumerate(cells)]
            return [result for kind in zip(*results, strict=True) for result in kind]

        if inputs[0].dims[0] == 1:  # as in streaming models
            results = step([*carried, *(x.squeeze(0) for x in inputs)], lambda value: value)
            results[len(carried) :] = [row.unsqueeze(0) for row in results[len(carried) :]]
        else:
            results = closed_scan(self.site, lambda body: step(body.inputs, body.capture), carried, inputs)
        return [results[at : at + directions] for at in range(0, len(carried), directions)], results[len(carried) :]

    def _masked_step(self, cell: Cell, values: Sequence[Value], kinds: int) -> list[Value]:
        """Past a sequence's end its states stand still and its output is zero, so a backward scan starts there."""
        old, (projected, *mask) = values[:kinds], values[kinds:]
        new = cell.step(projected, *old)
        output = new[0]
        for running in mask:
            new, output = [where(running, *pair) for pair in zip(new, old, strict=True)], where(running, output, 0)
        return [*new, output] if self.site.wants(0) else [*new]

    def _cells(self, recurrence: Value, extra: Value | None) -> Iterator[Cell]:
        directions, count = len(self.backward), len(self.cell.default_activations)
        names = self.activations or self.cell.default_activations * directions
        if len(names) not in (directions * count, 2 * count):
            raise FusileError(f"it needs {directions * count} activation functions, not {len(names)}")
        alphas, betas = iter(self.activation_alpha), iter(self.activation_beta)
        for at, matrix in enumerate(_by_direction(recurrence, directions)):
            activations = [activation(name, alpha=alphas, beta=betas) for name in names[at * count : (at + 1) * count]]
            own = extra and _by_direction(extra, directions)[at]
            yield self.cell(matrix.transpose(1, 0), own, activations, self.clip)


@imports("RNN")
def rnn(
    site: Site,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **attributes: Any,
) -> list[Value | None]:
    layer = _Layer(site, Simple, **attributes)
    own, recurrent = layer.biases(bias, recurrence)
    return layer.run(x, weights, recurrence, own + recurrent, lengths, [hidden])


@imports("GRU")
def gru(
    site: Site,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value | None]:
    layer = _Layer(site, Gru, **attributes)
    own, recurrent = layer.biases(bias, recurrence)
    if not linear_before_reset:
        return layer.run(x, weights, recurrence, own + recurrent, lengths, [hidden])
    *early, late = chunks(recurrent, 3)
    bias = own + concat([*early, late.like(0).broadcast(*late.dims)], 1)
    return layer.run(x, weights, recurrence, bias, lengths, [hidden], late)


@imports("LSTM")
def lstm(
    site: Site,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value | None]:
    layer = _Layer(site, CoupledLstm if input_forget else Lstm, **attributes)
    own, recurrent = layer.biases(bias, recurrence)
    peepholes = peepholes and layer.vectors("P", peepholes, 3 * layer.width(recurrence))
    return layer.run(x, weights, recurrence, own + recurrent, lengths, [hidden, cell], peepholes)


@imports("DynamicQuantizeLSTM", domain="com.microsoft")
def lstm_with_quantized_weights(
    site: Site,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *scales_and_zeros: Value | None,
    **attributes: Any,
) -> list[Value | None]:
    """Only the weights are 8-bit here. ONNX Runtime also rounds the input and each step's state, which loses more."""
    given = [parameter for parameter in scales_and_zeros if parameter is not None]
    if len(given) != 4 or any(parameter.rank not in (1, 2) for parameter in given):
        raise FusileError("W and R each need a scale and a zero point, for each direction or for each of its columns")

    def restored(matrix: Value, *parameters: Value) -> Value:
        spread = (each.unsqueeze(*range(1, 4 - each.rank)) for each in parameters)
        return apply(DequantizeLinear(), matrix, *spread).transpose(0, 2, 1)

    matrices = restored(weights, *given[:2]), restored(recurrence, *given[2:])
    return lstm(site, x, *matrices, bias, lengths, hidden, cell, peepholes, **attributes)

"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusile.builder.recurrent import RecurrentLayer
from fusile.builder.recurrent_cells import Cell, CoupledLstm, Gru, Lstm, Simple, chunks
from fusile.builder.value import Value, apply, concat, where
from fusile.errors import FusileError
from fusile.frontends.onnx.operators.recurrent_activations import named_activations
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Size
from fusile.ir.dtypes import INT64, working_type
from fusile.ir.guards import Guard
from fusile.ops.quantize import DequantizeLinear

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {1: ("Tanh",), 3: ("Sigmoid", "Tanh"), 4: ("Sigmoid", "Tanh", "Tanh")}  # by the number of gates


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
        return _expect(self.site, name, value, len(self.backward), length).unsqueeze(1)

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
        (_, batch, features), width, directions = x.dims, self.width(recurrence), len(self.backward)
        units, usual = self.cell.gates * width, _USUAL_ACTIVATIONS[self.cell.gates]
        weights = _expect(self.site, "W", weights, directions, units, features).transpose(0, 2, 1)
        recurrence = _expect(self.site, "R", recurrence, directions, units, width).transpose(0, 2, 1)
        names = self.activations or usual * directions
        functions = named_activations(names, len(usual), directions, self.activation_alpha, self.activation_beta)
        cell = self.cell(recurrence, functions, extra, self.clip)

        zeros = weights.like(0).broadcast(directions, batch, width)
        starts = [
            _expect(self.site, name, self._time_first(given), *zeros.dims) if given else zeros
            for name, given in zip(("initial_h", "initial_c"), initial, strict=False)
        ]
        lengths = lengths and _expect(self.site, "sequence_lens", lengths, batch).astype(INT64)
        layer = RecurrentLayer(cell, weights, bias, self.backward, stacks=self.site.wants(0))
        finals = layer.run(self.site, x.astype(working_type(x.dtype)), starts, lengths)
        hidden = finals.pop().astype(x.dtype) if layer.stacks else None
        finals = [where(lengths.unsqueeze(1) > 0, last, 0) if lengths else last for last in finals]
        return [
            hidden.move_axis(2, 0) if hidden and self.layout else hidden,
            *(self._time_first(last).astype(x.dtype) for last in finals),
        ]

    def _time_first(self, x: Value) -> Value:
        return x.transpose(1, 0, 2) if self.layout else x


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
    bias = own + concat([*early, late.like(0).broadcast(*late.dims)], -1)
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

"""A recurrent layer: one product projects the inputs of all steps, and one scan takes the steps of all directions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusile.builder.context import Context
from fusile.builder.recurrent_cells import Cell, chunks
from fusile.builder.scans import close_scan, step_shapes
from fusile.builder.subgraph import Subgraph
from fusile.builder.value import Value, concat, iota, where
from fusile.builder.workspace import Workspace


@dataclass(frozen=True)
class RecurrentLayer:
    cell: Cell
    weights: Value  # [direction, feature, gates * width]
    bias: Value  # [direction, 1, gates * width]
    backward: Sequence[bool] = (False,)  # for each direction
    stacks: bool = True  # whether the hidden state of every step is wanted

    def run(self, context: Context, x: Value, states: Sequence[Value], lengths: Value | None = None) -> list[Value]:
        """The last states, and then all hidden ones as [step, direction, batch, width].

        `x` is [step, batch, feature]. Past a sequence's length its states stand still and its output is zero, so a
        backward direction starts there.
        """
        (steps, batch, features), directions = x.dims, len(self.backward)
        rows = self._for_each_direction(x).reshape(directions, steps * batch, features)
        scanned = [(rows @ self.weights + self.bias).reshape(directions, steps, batch, self.weights.dims[-1])]
        if lengths:
            scanned.append(self._for_each_direction(iota(steps).reshape(steps, 1, 1) < lengths.unsqueeze(1)))
        results = self._scan(context, states, [each.move_axis(1, 0) for each in scanned])
        lasts, stacked = results[: len(states)], results[len(states) :]
        return [*lasts, *(concat(self._in_own_time(chunks(hidden, directions, 1), 0), 1) for hidden in stacked)]

    def _for_each_direction(self, x: Value) -> Value:
        return concat(self._in_own_time([x.unsqueeze(0)] * len(self.backward), 1), 0)

    def _in_own_time(self, values: Sequence[Value], axis: int) -> list[Value]:
        return [x.reverse(axis) if backward else x for x, backward in zip(values, self.backward, strict=True)]

    def _scan(self, context: Context, states: Sequence[Value], scanned: Sequence[Value]) -> list[Value]:
        if scanned[0].dims[0] == 1:  # as in streaming models
            results = self._step(self.cell, states, *(x.squeeze(0) for x in scanned))
            return [*results[: len(states)], *(row.unsqueeze(0) for row in results[len(states) :])]
        body = Subgraph(Context(Workspace(context.workspace.attempt), context.origin, f"{context.path}/body"))
        for shape in step_shapes(states, scanned):
            body.add_input(shape)
        extra = self.cell.extra and body.capture(self.cell.extra)
        cell = replace(self.cell, recurrence=body.capture(self.cell.recurrence), extra=extra)
        results = self._step(cell, body.inputs[: len(states)], *body.inputs[len(states) :])
        return close_scan(context, body, results, states, scanned)

    def _step(self, cell: Cell, old: Sequence[Value], projected: Value, running: Value | None = None) -> list[Value]:
        new = cell.step(projected, *old)
        output = new[0]
        if running:
            new, output = [where(running, *pair) for pair in zip(new, old, strict=True)], where(running, output, 0)
        return [*new, output] if self.stacks else [*new]

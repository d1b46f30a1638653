"""Mixtures of experts, in which each row meets only the matrices that were chosen for it."""

from collections.abc import Callable
from dataclasses import dataclass

from fusile.builder.precision import widened
from fusile.builder.value import Value, apply, iota
from fusile.ops.linear import GroupedMatMul
from fusile.ops.scatter import Scatter
from fusile.ops.selection import TopIndices


@dataclass(frozen=True)
class Dispatch:
    """The choices of all rows, sorted by expert, so that each matrix is read once."""

    choices: Value  # [rows, choices]: the experts
    order: Value  # for each sorted choice, its flat place in `choices`
    experts: Value  # likewise, its expert

    @staticmethod
    def of(choices: Value) -> "Dispatch":
        flat = choices.reshape(choices.shape.elements)
        order = apply(TopIndices(0, flat.dims[0], largest=False), flat)
        return Dispatch(choices, order, flat.gather(order))

    def spread(self, x: Value) -> Value:
        """A row of `x` for each sorted choice."""
        return x.gather(self.order / self.choices.dims[1])

    def linear(self, x: Value, weights: Value, bias: Value | None) -> Value:
        """Each sorted row times its expert's weights, of [experts, inputs, outputs]."""
        y = apply(GroupedMatMul(), x, weights, self.experts.unsqueeze(1)).squeeze(1)
        return y if bias is None else y + bias.gather(self.experts)

    def collect(self, y: Value) -> Value:
        """From sorted rows to [rows, choices, width]."""
        ranks = iota(self.order.dims[0])
        return y.gather(apply(Scatter(), ranks, ranks, self.order).reshape(*self.choices.dims))


def top_experts(scores: Value, count: int) -> Value:
    return apply(TopIndices(1, count), scores)


def mixture(x: Value, choices: Value, shares: Value, expert: Callable[[Dispatch, Value], Value]) -> Value:
    """For each row, the sum of its chosen experts' results, each times its share. `expert` works on sorted rows."""
    dispatch = Dispatch.of(choices)
    results = dispatch.collect(expert(dispatch, dispatch.spread(x)))
    return (widened(results) * widened(shares).unsqueeze(2)).sum(1).squeeze(1).astype(x.dtype)

"""Loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fusile.builder.scans import no_rows
from fusile.builder.subgraph import Subgraph, check_unrolled
from fusile.builder.value import Value, concat, constant
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph
from fusile.frontends.onnx.operators.branches import as_condition
from fusile.frontends.onnx.operators.containers import content
from fusile.frontends.onnx.registry import imports
from fusile.frontends.onnx.site import Site
from fusile.ir.dims import Dim, Size, maximum
from fusile.ir.dtypes import INT64
from fusile.ir.inputs import UnrankedShape
from fusile.ir.module import Instruction
from fusile.ir.shape import OptionalShape, Shape, TupleShape
from fusile.ops.containers import InsertItem, covering
from fusile.ops.control import Loop

_ENDLESS = 2**63 - 1
_PLAUSIBLE_STEPS = 2**31 - 1  # a larger limit is a way to say "no limit"
_PEELED_STEPS = 1  # often only the first step is special: it meets an empty list, or a scalar zero


def stack_rows(rows: Sequence[Value], declared: Shape) -> Value:
    """Without a row, what the model declares is all there is to go by."""
    if rows:
        return concat([row.unsqueeze(0) for row in rows], 0)
    return no_rows(Shape(declared.dtype, [dim if isinstance(dim, int) else 0 for dim in declared.dims]))


@imports("Loop")
def loop(
    site: Site, limit: Value | None = None, proceed: Value | None = None, *initial: Value, body: Graph
) -> list[Value]:
    """Steps that cannot share a closed body are inlined, as many as the present call takes.

    The body's condition ends the loop even if none goes in, as in ONNX Runtime: ONNX Script's `break` relies on it.
    """
    if len(body.inputs) != 2 + len(initial) or len(body.outputs) <= len(initial):
        raise FusileError(
            f"it carries {len(initial)} values, but its body has {len(body.inputs)} inputs "
            f"and {len(body.outputs)} outputs"
        )
    state = _LoopState(
        body,
        limit=constant(_ENDLESS, INT64) if limit is None else limit.reshape().astype(INT64),
        proceed=constant(True) if proceed is None else as_condition(proceed),
        carried=list(initial),
    )
    while True:
        count = len(state.steps)
        if count <= _PEELED_STEPS and (results := site.closed(partial(state.remaining_steps, site), str(count))):
            return results
        if not site.constant((state.limit > count) & state.proceed):
            return [*state.carried, *state.stacks()]
        check_unrolled(count + 1)
        state.inline_step(site)


def _hoist_appends(body: Subgraph[Site]) -> tuple[int, ...]:
    """Leaves it to the loop to append to a carried sequence, which the body would have to copy at each step."""
    proceed, *results = body.module.results
    places = []
    for place, carried in enumerate(body.inputs[1:]):
        match results[place]:
            case Instruction(InsertItem(), [sequence, item]) if sequence is carried.instruction:
                results[place] = item
                places.append(place)
    body.module.set_inputs(body.module.seal(), [proceed, *results])
    body.module.remove_unread()
    return tuple(places)


@dataclass
class _LoopState:
    """A loop after the steps that have been inlined."""

    graph: Graph
    limit: Value
    proceed: Value
    carried: list[Value]
    steps: list[list[Value]] = field(default_factory=list)  # the rows that each gave

    def inline_step(self, site: Site) -> None:
        count = len(self.steps)
        self.proceed, *results = self._step(site, constant(count, INT64), self.carried, f"step{count}")
        self.steps.append(results[len(self.carried) :])
        self.carried = results[: len(self.carried)]

    def stacks(self) -> list[Value]:
        declared = self.graph.outputs[1 + len(self.carried) :]
        return [stack_rows([step[index] for step in self.steps], shape) for index, (_, shape) in enumerate(declared)]

    def remaining_steps(self, site: Site, label: str) -> list[Value]:
        body, carried, results = self._settled_body(site)
        updated, rows = results[: len(carried)], results[len(carried) :]
        starts = self.stacks() if self.steps else map(no_rows, rows)
        length = self._length(body)
        shapes = [*carried, *(Shape(row.dtype, [length, *row.dims]) for row in rows)]
        op = partial(Loop, body.module, len(carried), len(rows), len(self.steps), _hoist_appends(body), label=label)
        operands = [self.limit, self.proceed, *self.carried, *starts, *body.captures]
        finals = site.declare(op, TupleShape(*shapes), *operands).parts
        for index, shape in enumerate(updated):
            if not isinstance(shape, OptionalShape):  # an optional may enter a loop that gives a plain value
                finals[index] = content(site, finals[index])
        return finals

    def _step(self, site: Site, count: Value, carried: Sequence[Value], label: str = "") -> list[Value]:
        # Some exporters make vectors of these two.
        controls = [
            value.reshape(*[1] * declared.rank)
            for value, (_, declared) in zip((count, constant(True)), self.graph.inputs, strict=False)
        ]
        proceed, *results = site.inline(self.graph, [*controls, *carried], label)
        return [as_condition(proceed), *results]

    def _settled_body(self, site: Site) -> tuple[Subgraph[Site], list[Shape], list[Shape]]:
        """Loosens the carried shapes until they cover what the body makes of them. Returns both with the body."""
        carried = [covering(value.shape, value.shape) for value in self.carried]
        while True:
            body = site.subgraph([Shape(INT64), *carried], self.graph, f"from{len(self.steps)}")
            _, *results = body.finish(self._step(body.site, body.inputs[0], body.inputs[1:]))
            looser = list(map(covering, carried, results))
            if any(isinstance(shape, UnrankedShape) for shape in looser):
                raise FusileError("a carried value changes its rank")
            if looser == carried:
                return body, carried, results
            carried = looser

    def _length(self, body: Subgraph[Site]) -> Size:
        """The number of all steps, which is a plain size if nothing but the limit can end the loop."""
        conditions = (self.proceed.data, Value(body.module.results[0]).data)
        if self.limit.sizes is None or not all(conditions):
            return Dim()
        limit: Size = self.limit.sizes.item()
        return Dim() if isinstance(limit, int) and limit > _PLAUSIBLE_STEPS else maximum(limit, len(self.steps))

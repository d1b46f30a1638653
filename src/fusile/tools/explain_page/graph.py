"""The fused graph, drawn as a commit log is: a row for each kernel, and a lane for each result that awaits a reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusile.ir.builtins import Buffer, Parameter
from fusile.ir.module import Instruction, Module
from fusile.ops.control import Control
from fusile.ops.memory import Written, operands_of
from fusile.tools.perf import Trace


@dataclass
class Row:
    readers: list[int] = field(default_factory=list)  # the rows that read this one's result, in order
    inputs: list[str] = field(default_factory=list)  # of the model, which it reads
    outputs: list[str] = field(default_factory=list)  # of the model, which it writes
    lane: int = 0


def fused_graph(trace: Trace, output_names: Sequence[str]) -> list[Row]:
    place = {at: index for index, at in enumerate(trace.kernels)}
    rows = [Row() for _ in place]
    makers: dict[Instruction, dict[Instruction, None]] = {}  # the kernels and inputs behind a value, through views

    def follow(module: Module) -> None:
        for at in module:
            if at not in makers:
                read = {maker: None for operand in sources(at) for maker in makers[operand]}
                makers[at] = {at: None} if at in place or isinstance(at.op, Parameter) else read
                for maker in read if at in place else ():
                    if isinstance(maker.op, Parameter):
                        rows[place[at]].inputs.append(maker.op.label)
                    else:
                        rows[place[maker]].readers.append(place[at])

    def sources(at: Instruction) -> Sequence[Instruction]:
        """A loop is drawn as its first step."""
        if not isinstance(at.op, Control):
            return () if isinstance(at.op, Buffer) else at.inputs[1:] if isinstance(at.op, Written) else operands_of(at)
        parameters = (parameter for body in at.op.modules for parameter in body.parameters.values())
        makers.update((inner, makers[outer]) for inner, outer in zip(parameters, at.op.passed(at.inputs), strict=False))
        for body in at.op.modules:
            follow(body)
        return [result for body in at.op.modules for result in body.results]

    follow(trace.module)
    for name, result in zip(output_names, trace.module.results, strict=True):
        for maker in makers[result].keys() & place.keys():
            rows[place[maker]].outputs.append(name)
    _assign_lanes(rows)
    return rows


def _assign_lanes(rows: Sequence[Row]) -> None:
    """Short edges choose first, so that chains run straight and long edges pass outside them."""
    lengths = [row.readers[-1] - index if row.readers else 1 for index, row in enumerate(rows)]
    lanes: list[int] = []  # each with a bit for every row that it is taken in
    for index in sorted(range(len(rows)), key=lengths.__getitem__):
        span = ((1 << lengths[index]) - 1) << index
        lane = rows[index].lane = next((at for at, taken in enumerate(lanes) if not taken & span), len(lanes))
        if lane == len(lanes):
            lanes.append(0)
        lanes[lane] |= span

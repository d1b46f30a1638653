"""A schedule as text, for people to read."""

from collections.abc import Iterator, Sequence
from typing import assert_never

from fusile.errors import printable
from fusile.ir.dtypes import short_name
from fusile.ir.module import Instruction
from fusile.ops.fused import Fused
from fusile.ops.memory import unwrapped
from fusile.runtime.schedule import (
    Bind,
    Check,
    Choose,
    Exchange,
    HostCall,
    Launch,
    Location,
    Read,
    Repeat,
    Reserve,
    Schedule,
    Step,
    Transport,
    Write,
)

_INDENT = "    "


def format_schedule(schedule: Schedule) -> str:
    module = schedule.module
    inputs = zip(module.parameters.items(), schedule.inputs, strict=True)
    lines = [
        *(f"input {name!r}: {at.shape}{'' if region is None else f' in r{region}'}" for (name, at), region in inputs),
        *(f"literal {at.shape} in r{region}" for at, region in schedule.literals),
        *_lines(schedule.steps),
        f"return {', '.join(_place(result.location) for result in schedule.results)}",
    ]
    return "\n".join(map(printable, lines))


def _place(location: Location | None) -> str:
    if location is None:
        return "host"
    return f"r{location.region}[{location.offset}]" if location.offset != 0 else f"r{location.region}"


def _work(at: Instruction) -> str:
    op = unwrapped(at.op)
    inner = [each.op.name for each in op.body if each.inputs and not each.viewed] if isinstance(op, Fused) else []
    return "+".join(name for name in inner if name != "return") or op.name


def _indented(steps: Sequence[Step]) -> list[str]:
    return [_INDENT + line for line in _lines(steps)] or [f"{_INDENT}pass"]


def _lines(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case Bind(symbol, value):
                yield f"size {symbol} = {value}"
            case Read(symbol, source, dtype):
                yield f"size {symbol} = {short_name(dtype)} at {_place(source)}"
            case Write(target, value):
                yield f"write {_place(target)} = {value}"
            case Check(guard):
                yield f"check {guard.left} {guard.relation} {guard.right}"
            case Reserve(block, size, _, kept):
                yield f"allocate r{block}: {size} bytes" + f", keeping {kept}" * (kept != 0)
            case Exchange(blocks, sources):
                yield "swap " + " = ".join(", ".join(f"r{block}" for block in side) for side in (blocks, sources))
            case Transport(target, source, size):
                yield f"copy {_place(target)} = {size} bytes at {_place(source)}"
            case Launch(at):
                results = ", ".join(f"{_place(location)}: {x.shape}" for x, location in step.results)
                yield f"launch {results} = {_work(at)}({', '.join(_place(location) for _, location in step.sources)})"
            case HostCall(at, result, locations):
                yield f"call {_place(result)}: {at.shape} = {_work(at)}({', '.join(map(_place, locations))})"
            case Repeat(_, condition, body):
                yield from [f"while {condition} > 0:", *_indented(body)]
            case Choose(_, condition, then, otherwise):
                yield from [f"if {condition} > 0:", *_indented(then), "else:", *_indented(otherwise)]
            case _:
                assert_never(step)

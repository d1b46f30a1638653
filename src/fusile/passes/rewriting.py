"""The rewrite engine. A rule is a pure function, and only this driver edits the module."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fusile.ir.builtins import Literal
from fusile.ir.dtypes import Array
from fusile.ir.module import Instruction, Module
from fusile.ir.op import Op
from fusile.ops.views import Broadcast

Rewrite = Callable[[Instruction], Instruction | None]


@dataclass(frozen=True)
class Rule:
    kinds: tuple[type[Op], ...]
    apply: Rewrite


def rule(*kinds: type[Op]) -> Callable[[Rewrite], Rule]:
    """Makes a rule of a function that, given an instruction of one of these kinds, returns a better one or None."""
    return lambda function: Rule(kinds, function)


def rewrite(module: Module, rules: Iterable[Rule]) -> bool:
    """Applies the rules once through the module, and again to what they make. Returns whether any applied."""
    rules = list(rules)
    by_kind: dict[type[Op], list[Rewrite]] = {}

    def rules_for(kind: type[Op]) -> list[Rewrite]:
        if kind not in by_kind:
            by_kind[kind] = [each.apply for each in rules if issubclass(kind, each.kinds)]
        return by_kind[kind]

    module.seal()
    changed, pending = False, list(module)[::-1]
    while pending:
        at = pending.pop()
        if at.module and (better := next(filter(None, (apply(at) for apply in rules_for(type(at.op)))), None)):
            pending += module.substitute(at, better)[::-1]
            changed = True
    return changed


def constant_data(at: Instruction) -> Array | None:
    """The contents of a literal, or of a literal that is broadcast, before the broadcast."""
    match at:
        case Instruction(Literal(data)) | Instruction(Broadcast(), [Instruction(Literal(data))]):
            return data
    return None


def scalar_value(at: Instruction) -> Array | None:
    """The one value that a constant holds."""
    data = constant_data(at)
    return data.reshape(()) if data is not None and data.size == 1 else None

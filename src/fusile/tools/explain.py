"""Showing what the compiler made of a model."""

from collections.abc import Mapping
from dataclasses import dataclass

from fusile.errors import FusileError
from fusile.ir.builtins import Buffer, Element, Literal, Parameter, Return
from fusile.ir.module import Instruction, Module
from fusile.ops.control import nested
from fusile.ops.fused import Fused
from fusile.ops.memory import unwrapped
from fusile.passes.runner import pass_name, run_passes
from fusile.targets import Target

IMPORTED = "import"


@dataclass(frozen=True)
class KernelSummary:
    operators: list[str]
    result: str
    nodes: list[str]  # of the user's model


@dataclass(frozen=True)
class Explanation:
    passes: list[str]
    after: str
    program: str
    kernels: list[KernelSummary]


def _computes(at: Instruction) -> bool:
    return not at.viewed and not isinstance(at.op, Parameter | Literal | Buffer | Element | Return)


def summarize_kernel(at: Instruction, sizes: Mapping[str, int]) -> KernelSummary:
    op = unwrapped(at.op)
    operators = [inner.op.name for inner in op.body if _computes(inner)] if isinstance(op, Fused) else [op.name]
    return KernelSummary(
        operators,
        ", ".join(str(shape.substituted(sizes).as_standard()) for shape in at.result_shapes),
        [origin.name for origin in at.origins],
    )


def explain(module: Module, target: Target, after: str | None = None) -> Explanation:
    """The program after the named pass, by default the last, and the kernels of the finished one."""
    steps = target.passes_for(module)
    names = [IMPORTED, *map(pass_name, steps)]
    after = after or names[-1]
    if after not in names:
        raise FusileError(f"There is no pass {after!r}; choose from {names}.")
    cut = names.index(after)
    run_passes(module, steps[:cut], validate=True)
    program = str(module)
    run_passes(module, steps[cut:], validate=True)
    return Explanation(names, after, program, [summarize_kernel(at, {}) for at in nested(module) if _computes(at)])

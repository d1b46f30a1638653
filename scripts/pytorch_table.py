"""Writes the tables of PyTorch's operators: python -m scripts.pytorch_table docs/pytorch-operators.md

All is observed: samples of each entry in PyTorch's OpInfo database go through the back end, onto the `ref` target.
A result that is not eager's ends the script.
"""

import logging
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
from torch._export.utils import _collect_all_valid_cia_ops

from fusile.frontends.torch.registry import IMPORTERS
from tests.pytorch.samples import DECOMPOSITIONS, OPERATORS, SAMPLES, Outcome, checked, samples

PAGE = """# PyTorch's operators

`make docs` writes this page, from up to {samples} samples of each of {total} entries in the OpInfo database of
PyTorch {version}. They are of float32, or else of int64. [PyTorch](pytorch.md) explains host steps.

## Core ATen

Fusile imports, or has decomposed, {covered} of the {core} operators on tensors in Core ATen. These are host steps:

{lacking}

## Functions

Fusile imports all that these {count} entries do in the samples:

{compiled}

These have no such sample for the CPU, or PyTorch cannot trace them as one graph:

{untraced}

These leave something to PyTorch:

| Entry | Host steps | In which samples |
|---|---|---|
{hosted}

## Importers

Other operators are decomposed into these. `make test-pytorch` holds each to eager mode on the samples of the entry
beside it. Those without an entry have cases of their own.

| Operator | Entry |
|---|---|
{importers}
"""


def short(op: object) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def listed(names: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) + ".", 120)


def core_operators() -> list[torch._ops.OpOverload]:
    """Those that give tensors. The others are arithmetic on sizes."""
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    every = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts)
    return [op for op in every if torch.Tag.core in op.tags and "Tensor" in str(op._schema.returns[0].type)]


def importer_rows(outcomes: dict[str, list[Outcome]]) -> list[str]:
    """An operator goes with an entry of its own name, or else with the one that has the fewest others."""
    reached = defaultdict(list)
    for name, found in outcomes.items():
        for outcome in found:
            for op in () if outcome.left_to_pytorch else outcome.operators:
                namesake = OPERATORS[name].name.rpartition(".")[2] == short(op).partition(".")[0].strip("_")
                reached[op].append((not namesake, sum(map(IMPORTERS.__contains__, outcome.operators)), name))
    return sorted(f"| `{short(op)}` | {f'`{min(reached[op])[2]}`' if reached[op] else ''} |" for op in IMPORTERS)


def page(outcomes: dict[str, list[Outcome]]) -> str:
    compiled, untraced, hosted = [], [], []
    for name, found in sorted(outcomes.items()):
        left = [outcome.left_to_pytorch for outcome in found if outcome.traced]
        if any(left):
            steps = ", ".join(f"`{short(op)}`" for op in sorted(set().union(*left)))
            hosted.append(f"| `{name}` | {steps} | {'all' if all(left) else 'some'} |")
        else:
            (compiled if left else untraced).append(name)
    core, handled = core_operators(), {*IMPORTERS, *DECOMPOSITIONS, *_collect_all_valid_cia_ops()}
    return PAGE.format(
        samples=SAMPLES,
        total=len(outcomes),
        version=torch.__version__.partition("+")[0],
        covered=len(handled.intersection(core)),
        core=len(core),
        lacking=listed([short(op) for op in core if op not in handled]),
        count=len(compiled),
        compiled=listed(compiled),
        untraced=listed(untraced),
        hosted="\n".join(hosted),
        importers="\n".join(importer_rows(outcomes)),
    )


if __name__ == "__main__":
    logging.disable()
    Path(sys.argv[1]).write_text(page({name: [checked(name, each) for each in samples(name)] for name in OPERATORS}))

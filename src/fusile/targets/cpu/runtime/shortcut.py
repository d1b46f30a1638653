"""The quick way to call a module that is one native run, with kernels that write all of its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.ir.builtins import Allocate, Buffer, OutputParameter
from fusile.ir.dims import value_of
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.ops.cache import Append
from fusile.targets.cpu.codegen.kernel import FRAME_REGIONS
from fusile.targets.cpu.runtime.pool import Pool
from fusile.targets.cpu.runtime.steps import NativeRun
from fusile.targets.cpu.runtime.workspace import Workspace, address_of


@dataclass(frozen=True)
class PlainSchedule:
    run: NativeRun
    pool: Pool
    inputs: list[tuple[int, int]]  # which argument goes into which word of the frame
    arenas: list[tuple[Instruction, int]]
    outputs: list[tuple[Shape, int]]
    passed_back: list[tuple[int, int]]  # which argument, a stream's cache, is which result


def plain_schedule(
    module: Module,
    schedule: Sequence[NativeRun | Instruction],
    regions: Mapping[Instruction, int],
    pool: Pool,
) -> PlainSchedule | None:
    runs = [action for action in schedule if not (isinstance(action, Instruction) and isinstance(action.op, Buffer))]
    parameters, slots = list(module.parameters.values()), {at: FRAME_REGIONS + region for at, region in regions.items()}
    root = {result: _root(result) for result in module.results}
    fresh = [result for result in module.results if not isinstance(result.op, Append)]
    owners = {
        root[result]
        for result in fresh
        if result.shape.standard and result.shape.elements == root[result].shape.elements
    }
    buffers = {at for at in slots if isinstance(at.op, OutputParameter)}
    if len(runs) != 1 or not isinstance(runs[0], NativeRun) or owners != buffers or len(owners) != len(fresh):
        return None
    if not all(at.shape.standard for at in parameters):
        return None
    return PlainSchedule(
        runs[0],
        pool,
        [(index, slots[at]) for index, at in enumerate(parameters) if at in slots],
        [(at, slot) for at, slot in slots.items() if isinstance(at.op, Allocate)],
        [(result.shape, slots[root[result]]) for result in fresh],
        [(parameters.index(root[x]), at) for at, x in enumerate(module.results) if isinstance(x.op, Append)],
    )


def _root(at: Instruction) -> Instruction:
    while parent := at.aliased:
        at = parent
    return at


class Shortcut:
    """A plain schedule at given sizes."""

    def __init__(self, plan: PlainSchedule, sizes: Mapping[str, int]) -> None:
        self.plan, self.table = plan, plan.run.table(sizes)
        self.arenas = [(at, slot, value_of(at.shape.bytes, sizes)) for at, slot in plan.arenas]
        self.outputs = [
            ([value_of(dim, sizes) for dim in shape.dims], shape.dtype, slot) for shape, slot in plan.outputs
        ]

    def run(self, arguments: Sequence[Any], workspace: Workspace) -> list[Any] | None:
        """None if the general way must take over: an input has to be copied first, or a kernel's failure explained."""
        plan, table, frame = self.plan, self.table, workspace.frame
        if workspace.prepared_for is not table:
            workspace.prepared_for = None
            for at, slot, size in self.arenas:
                frame[slot] = workspace.block(at, size)[1]
            workspace.scratch = workspace.block(None, table.scratch_bytes * plan.pool.threads)[1]
            workspace.prepared_for = table
        for index, slot in plan.inputs:
            if not (value := arguments[index]).flags.c_contiguous:
                return None
            frame[slot] = address_of(value)
        results = []
        for dims, dtype, slot in self.outputs:
            results.append(result := np.empty(dims, dtype))
            frame[slot] = address_of(result)
        if (
            plan.pool.run(
                table.address,
                table.count,
                workspace.frame_address,
                workspace.scratch,
                table.scratch_bytes,
                table.parallel,
            )
            >= 0
        ):
            return None
        for index, place in plan.passed_back:
            results.insert(place, arguments[index])
        return results

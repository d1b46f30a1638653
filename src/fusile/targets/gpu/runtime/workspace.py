"""An executable's device memory, and the launches and graphs that hold addresses in it."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from fusile.ir.dims import ceil_divide, static
from fusile.ir.dtypes import INT64
from fusile.ir.formulas import Formulas, compile_formulas
from fusile.ir.module import Instruction
from fusile.targets.gpu.kernels.faults import FAULTS
from fusile.targets.gpu.kernels.random import KEY
from fusile.targets.gpu.runtime.device import Memory
from fusile.targets.gpu.runtime.lineup import Entry, Graph, Lineup
from fusile.targets.gpu.runtime.steps import KernelRun
from fusile.targets.gpu.runtime.tuning import Tuner

MAX_LINEUPS = 16  # for each run of kernels; past this, the one unused for longest is dropped
_WEIGHT_ALIGNMENT = 256


class _Choice(NamedTuple):
    lineup: Lineup
    scratch: Sequence[str]
    scratch_bytes: Formulas


class Workspace:
    """One call at a time may use it."""

    def __init__(self, tuner: Tuner, literals: Sequence[tuple[Instruction, int]], fault_words: int) -> None:
        self.tuner, self.device = tuner, tuner.device
        self.lock = threading.Lock()
        self.last_stream: object = None
        sizes = (static(ceil_divide(at.shape.bytes, _WEIGHT_ALIGNMENT)) * _WEIGHT_ALIGNMENT for at, _ in literals)
        *starts, total = accumulate(sizes, initial=0)
        self._weights: dict[Hashable, int] = {
            region: start for (_, region), start in zip(literals, starts, strict=True)
        }
        self.blocks: dict[Hashable, Memory] = {None: self.device.allocate(total)}
        """The weights, each block by its region, and the kernels' scratch memory by its name."""
        self.lent: dict[Hashable, Memory] = {}
        """The caller's tensors by their regions, during a call."""
        self.views: dict[Hashable, Any] = {}
        self._mailbox, self.faults = self.device.mailbox(fault_words + 1)
        self._choices: dict[KernelRun, OrderedDict[Hashable, _Choice]] = defaultdict(OrderedDict)
        for at, region in literals:
            self.device.view(*self.locate(region), at.shape).assign(at.op.evaluate())

    def locate(self, owner: Hashable) -> tuple[Memory, int]:
        if owner in self.lent:
            return self.lent[owner], 0
        if owner in self._weights:
            return self.blocks[None], self._weights[owner]
        return self._mailbox if owner == FAULTS else self.blocks[owner], 0

    def memories(self) -> Iterator[Memory]:
        yield from self.blocks.values()
        yield from (lineup.table for lineup in self._lineups() if lineup.table is not None)

    def _lineups(self) -> Iterator[Lineup]:
        return (choice.lineup for choices in self._choices.values() for choice in choices.values())

    def reserve(self, owner: Hashable, size: int, may_grow: bool = True, kept: int = 0) -> None:
        """Room to grow saves a new block, and new graphs, at each slightly larger size."""
        if owner not in self.blocks or self.blocks[owner].numel() < size:
            self.device.synchronize()
            for lineup in self._lineups():
                lineup.graphs.clear()
            self.views.clear()
            contents = self.blocks[owner][:kept] if kept else None
            self.blocks.pop(owner, None)
            self.blocks[owner] = self.device.allocate(size + size // 2 * may_grow)
            if contents is not None:
                self.blocks[owner][: len(contents)] = contents

    def exchange(self, blocks: Sequence[int], sources: Sequence[int]) -> None:
        memories = [self.blocks.pop(source, None) for source in sources]
        self.blocks |= {block: memory for block, memory in zip(blocks, memories, strict=True) if memory is not None}

    def prepared(self, run: KernelRun, sizes: Mapping[str, int]) -> Graph:
        if (key := run.bracket(sizes)) not in (recent := self._choices[run]):
            recent[key] = self._choose(run, sizes)
            if len(recent) > MAX_LINEUPS:
                self.device.synchronize()  # its graphs may still be running
                recent.popitem(last=False)
        recent.move_to_end(key)
        lineup, scratch, scratch_bytes = recent[key]
        for name, size in zip(scratch, scratch_bytes(sizes), strict=True):
            self.reserve(name, size)
        if run.draws:
            self.reserve(KEY, len(run.draws) * INT64.itemsize)
            self.device.send([int(op.generator().integers(1 << 63)) for op in run.draws.values()], self.blocks[KEY])
        return lineup.prepared(sizes, self.locate)

    def _choose(self, run: KernelRun, sizes: Mapping[str, int]) -> _Choice:
        kernels, entries = self.tuner.kernels(run.problems, sizes), []
        for step in run.steps:
            kernel = kernels[step.problem]
            words = {FAULTS: step.faults, KEY: list(run.draws).index(step) if step in run.draws else 0}
            scratch = ((name, words.get(name, 0) * INT64.itemsize) for name in kernel.scratch)
            entries.append(Entry(kernel, [*step.tensors, *scratch]))
        needs = list({need for kernel in kernels.values() for need in kernel.scratch.items() if need[0] != FAULTS})
        return _Choice(
            Lineup(self.device, entries), [name for name, _ in needs], compile_formulas([size for _, size in needs])
        )

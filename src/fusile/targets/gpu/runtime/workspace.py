"""An executable's device memory, and the launches and graphs that hold addresses in it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from fusile.ir.dims import ceil_divide, static, value_of
from fusile.ir.dtypes import INT64
from fusile.ir.module import Instruction
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.kernels.indexing import FAULTS
from fusile.targets.gpu.runtime.device import Memory, Work
from fusile.targets.gpu.runtime.steps import KernelRun, KernelStep
from fusile.targets.gpu.runtime.tuning import Tuner

MAX_SIZES = 16  # for each run of kernels; past this, the graph unused for longest is dropped
_WEIGHT_ALIGNMENT = 256


@dataclass
class Prepared:
    """A run of kernels at given sizes."""

    launches: dict[KernelStep, Work]
    may_fail: bool
    replay: Work | None = None
    has_run: bool = False


class Workspace:
    """One call at a time may use it."""

    def __init__(self, tuner: Tuner, literals: Sequence[tuple[Instruction, int]], fault_words: int) -> None:
        self.tuner, self.device = tuner, tuner.device
        self.lock = threading.Lock()
        self.last_stream: object = None
        sizes = (static(ceil_divide(at.shape.bytes, _WEIGHT_ALIGNMENT)) * _WEIGHT_ALIGNMENT for at, _ in literals)
        *starts, total = accumulate(sizes, initial=0)
        self._weights = {region: start for (_, region), start in zip(literals, starts, strict=True)}
        self.blocks: dict[Hashable, Memory] = {None: self.device.allocate(total)}
        """The weights, each block by its region, and the kernels' scratch memory by its name."""
        self.views: dict[Hashable, Any] = {}
        self._mailbox, self.faults = self.device.mailbox(fault_words + 1)
        self._prepared: dict[KernelRun, OrderedDict[tuple[int, ...], Prepared]] = {}
        for at, region in literals:
            self.device.view(*self.place(region, 0), at.shape).assign(at.op.evaluate())

    def place(self, region: int, offset: int) -> tuple[Memory, int]:
        start = self._weights.get(region)
        return (self.blocks[region], offset) if start is None else (self.blocks[None], start + offset)

    def reserve(self, owner: Hashable, size: int, may_grow: bool = True, kept: int = 0) -> None:
        """Room to grow saves a new block, and new graphs, at each slightly larger size."""
        if owner not in self.blocks or self.blocks[owner].numel() < size:
            self.device.synchronize()
            self._prepared.clear()
            self.views.clear()
            contents = self.blocks[owner][:kept] if kept else None
            self.blocks.pop(owner, None)
            self.blocks[owner] = self.device.allocate(size + size // 2 * may_grow)
            if contents is not None:
                self.blocks[owner][: len(contents)] = contents

    def exchange(self, blocks: Sequence[int], sources: Sequence[int]) -> None:
        memories = [self.blocks.pop(source, None) for source in sources]
        self.blocks |= {block: memory for block, memory in zip(blocks, memories, strict=True) if memory is not None}

    def prepared(self, run: KernelRun, sizes: Mapping[str, int]) -> Prepared:
        """A loop's blocks trade places, and each arrangement has its own graph."""
        memories = (id(self.blocks[region]) for region in run.regions if region not in self._weights)
        key = (*[sizes[symbol.name] for symbol in run.symbols], *memories)
        if key not in self._prepared.get(run, ()):
            fresh = self._prepare(run, sizes)
            self._prepared.setdefault(run, OrderedDict())[key] = fresh
        recent = self._prepared[run]
        recent.move_to_end(key)
        if len(recent) > MAX_SIZES:
            recent.popitem(last=False)
        return recent[key]

    def _prepare(self, run: KernelRun, sizes: Mapping[str, int]) -> Prepared:
        device, kernels, offsets = self.device, self.tuner.kernels(run.problems, sizes), run.offsets(sizes)
        for kernel in kernels.values():
            for name in kernel.scratch.keys() - {FAULTS}:
                self.reserve(name, value_of(kernel.scratch[name], sizes))
        numbers = {
            problem: [value_of(size, sizes) for size in (kernel.programs, *kernel.sizes)]
            for problem, kernel in kernels.items()
        }
        launches = {}
        for step in run.steps:
            kernel, (programs, *own_sizes) = kernels[step.problem], numbers[step.problem]
            places = [self.place(region, offsets[offset]) for region, offset in step.tensors]
            faults = self._mailbox, step.faults * INT64.itemsize
            places += [faults if name == FAULTS else (self.blocks[name], 0) for name in kernel.scratch]
            pointers = (
                device.pointer(*at, pointer.dtype) for at, pointer in zip(places, kernel.code.pointers, strict=True)
            )
            if programs:
                launches[step] = jit.launch(kernel.code, device.arch, programs, [*pointers, *own_sizes])
        return Prepared(launches, any(FAULTS in kernel.scratch for kernel in kernels.values()))

"""Kernels in a row, for all sizes at which their plans hold.

What differs from call to call lies in a table on the device: sizes, and addresses that move. A launch has as many
programs as it needs, rounded up to a power of two. So a decoder's next token, or a caller's next tensor, costs one
small copy, and replays the same graph.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusile.ir.dims import Size, static
from fusile.ir.dtypes import INT64
from fusile.ir.formulas import compile_formulas
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.kernels.writing import WrittenKernel
from fusile.targets.gpu.planning.plans import rounded_up
from fusile.targets.gpu.runtime.device import Device, Memory, Work, in_turn

Place = tuple[Hashable, Size]  # the owner of some memory, and an offset in bytes. Without an owner, just a number
Locator = Callable[[Hashable], tuple[Memory, int]]  # where an owner's memory begins


class Entry(NamedTuple):
    kernel: WrittenKernel
    places: Sequence[Place]  # for each of its pointers


@dataclass
class Graph:
    launches: list[Work | None]  # for each entry that has any program
    _replay: Work | None = None
    _has_run: bool = False

    @property
    def work(self) -> Work:
        return in_turn([launch for launch in self.launches if launch])

    def run(self, device: Device) -> None:
        """Only what comes a second time is captured."""
        if self._has_run and any(self.launches):
            self._replay = self._replay or device.capture(self.work)
        (self._replay or self.work)()
        self._has_run = True


class Lineup:
    def __init__(self, device: Device, entries: Sequence[Entry]) -> None:
        self._device, self._entries = device, entries
        words: list[Place] = [(None, size) for kernel, _ in entries for size in kernel.sizes]
        for kernel, places in entries:
            words += (place for place, pointer in zip(places, kernel.pointers, strict=True) if pointer.moves)
        self._words = {word: index for index, word in enumerate(dict.fromkeys(words))}
        self._owners = {owner for owner, _ in words} - {None}
        self._offsets = compile_formulas([offset for _, offset in self._words])
        counts = (phase.programs for kernel, _ in entries for phase in kernel.phases)
        self._counts: list[Size] = list(dict.fromkeys(count for count in counts if not isinstance(count, int)))
        self._count_values = compile_formulas(self._counts)
        self.table = device.allocate(len(self._words) * INT64.itemsize) if words else None
        self._sent: list[int] = []
        self.graphs: dict[tuple[int, ...], Graph] = {}
        """They hold the addresses that do not move, so they go when one of those does."""

    def prepared(self, sizes: Mapping[str, int], locate: Locator) -> Graph:
        """Puts the table for this call on the stream."""
        starts = {owner: memory.data_ptr() + start for owner in self._owners for memory, start in [locate(owner)]}
        pairs = zip(self._words, self._offsets(sizes), strict=True)
        words = [starts.get(owner, 0) + offset for (owner, _), offset in pairs]
        if self.table is not None and words != self._sent:
            self._device.send(words, self.table)
            self._sent = words
        counts = tuple(map(rounded_up, self._count_values(sizes)))
        if counts not in self.graphs:
            grids = dict(zip(self._counts, counts, strict=True))
            self.graphs[counts] = Graph([self._launch(entry, grids, locate) for entry in self._entries])
        return self.graphs[counts]

    def _launch(self, entry: Entry, grids: Mapping[Size, int], locate: Locator) -> Work | None:
        device, (kernel, places) = self._device, entry

        def word(place: Place) -> object:
            assert self.table is not None
            return device.pointer(self.table, self._words[place] * INT64.itemsize, INT64)

        arguments = []
        for (owner, offset), pointer in zip(places, kernel.pointers, strict=True):
            if pointer.moves:
                arguments.append(word((owner, offset)))
            else:
                memory, start = locate(owner)
                arguments.append(device.pointer(memory, start + static(offset), pointer.dtype))
        arguments += (word((None, size)) for size in kernel.sizes)
        counted = ((code, count if isinstance(count, int) else grids[count]) for code, count in kernel.phases)
        launches = [jit.launch(code, device.arch, count, arguments) for code, count in counted if count]
        return in_turn(launches) if launches else None

"""The alias analysis: whose memory each value lies in, where in it, and until when it is read."""

from collections import defaultdict
from typing import NamedTuple

from fusile.ir.dims import Size
from fusile.ir.module import Instruction, Module
from fusile.ir.region import Region
from fusile.ops.memory import Written


class Read(NamedTuple):
    place: int
    value: Instruction


class Aliases:
    """Follows a module in order. `visit` may assume that a value overwrites an operand, before the IR says so."""

    def __init__(self, module: Module) -> None:
        self.place = {at: index for index, at in enumerate(module)}
        self.root: dict[Instruction, Instruction] = {}
        """The instruction that owns a value's memory."""
        self.offset: dict[Instruction, Size] = {}
        """In elements, from the start of the root."""
        self.reads: dict[Instruction, list[Read]] = defaultdict(list)
        """For each root, the reads of the values visited so far, and of their views."""
        self._storage: dict[Instruction, Instruction] = {}
        self._regions: dict[Instruction, Region] = {}  # writes in place can chain thousands of views
        self._reads_through: dict[Instruction, list[Read]] = defaultdict(list)
        base: dict[Instruction, Instruction] = {}
        for at, index in self.place.items():
            if isinstance(at.op, Written):  # a new value, as a lone result is
                base[at] = at
                continue
            viewed = at.viewed
            base[at] = base[viewed] if viewed else at
            for operand in dict.fromkeys(at.inputs):
                if operand is not viewed:
                    self._reads_through[base[operand]].append(Read(index, operand))

    @classmethod
    def of(cls, module: Module) -> "Aliases":
        aliases = cls(module)
        for at in aliases.place:
            aliases.visit(at)
        return aliases

    def visit(self, at: Instruction, overwrites: Instruction | None = None) -> None:
        parent = overwrites or at.aliased
        viewed = None if overwrites else at.viewed
        self.root[at] = self.root[parent] if parent else at
        self.offset[at] = self.offset[parent] if parent else 0
        if viewed:
            self.offset[at] += at.op.offset(viewed.shape)
        self._storage[at] = self._storage[parent] if parent and not viewed else at
        self.reads[self.root[at]] += self._reads_through[at]

    def storage(self, value: Instruction) -> Instruction:
        """The root or the view that `value` was written into, or else `value` itself."""
        return self._storage.get(value, value)

    def last_read(self, root: Instruction) -> int:
        return max((read.place for read in self.reads[root]), default=self.place[root])

    def read_later(self, value: Instruction, now: Instruction) -> list[Instruction]:
        """The values in the same memory as `value` that are read after `now`, which may only advance."""
        reads = self.reads[self.root[value]]
        reads[:] = [read for read in reads if read.place > self.place[now]]
        return [read.value for read in reads]

    def region(self, value: Instruction) -> Region:
        """The part of its root that `value` shows."""
        region, alike = Region.whole(value.dims), []
        while viewed := (value := self.storage(value)).viewed:
            if region == Region.whole(value.dims):
                if value in self._regions:
                    region = self._regions[value]
                    break
                alike.append(value)
            region = value.op.backward_region(value.inputs.index(viewed), region, value.input_shapes)
            value = viewed
        self._regions |= dict.fromkeys(alike, region)
        return region

    def may_overlap(self, a: Instruction, b: Instruction) -> bool:
        """For two values in the same root."""
        return self.region(a).may_overlap(self.region(b))

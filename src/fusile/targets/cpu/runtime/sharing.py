"""One function for kernels that differ only in a few sizes, such as gathers from tables of many lengths."""

from dataclasses import dataclass, field, replace

from fusile.targets.cpu.codegen.function import Template
from fusile.targets.cpu.codegen.kernel import read_sizes
from fusile.targets.cpu.kernels.writing import CompiledKernel

_OWN_CODE = 3  # so many of a family keep their constants, which make for slightly better code
_MOST_ARGUMENTS = 6  # more would crowd the registers, as the offsets in an unrolled tile do


@dataclass
class _Family:
    """Kernels with one template. Two of its numbers have one label if they have been equal in every member."""

    first: tuple[int, ...]
    labels: list[int]
    varied: set[int] = field(default_factory=set)  # the places of numbers
    members: int = 0

    def admit(self, numbers: tuple[int, ...]) -> list[list[int]] | None:
        """The places that must be arguments, in groups that share one. None if that would take too many."""
        fresh: dict[tuple[int, int], int] = {}
        labels = [fresh.setdefault(pair, len(fresh)) for pair in zip(self.labels, numbers, strict=True)]
        varied = self.varied | {place for place, number in enumerate(numbers) if number != self.first[place]}
        groups: dict[int, list[int]] = {}
        for place in sorted(varied):
            groups.setdefault(labels[place], []).append(place)
        if len(groups) > _MOST_ARGUMENTS:
            return None
        self.labels, self.varied, self.members = labels, varied, self.members + 1
        return list(groups.values())


class Sharing:
    """Is shown each kernel of a program in turn, and returns one that does the same."""

    def __init__(self) -> None:
        self._families: dict[Template, _Family] = {}
        self._shown: dict[CompiledKernel, CompiledKernel] = {}

    def __call__(self, kernel: CompiledKernel) -> CompiledKernel:
        if kernel not in self._shown:
            self._shown[kernel] = self._shared(kernel)
        return self._shown[kernel]

    def _shared(self, kernel: CompiledKernel) -> CompiledKernel:
        numbers = kernel.numbers
        family = self._families.setdefault(kernel.template, _Family(numbers, [0] * len(numbers)))
        if not (groups := family.admit(numbers)) or family.members <= _OWN_CODE:
            return kernel
        prologue, arguments = read_sizes(kernel.argument_count, len(groups))
        operands = list[int | str](numbers)
        for group, argument in zip(groups, arguments, strict=True):
            for place in group:
                operands[place] = argument
        sizes = (*kernel.sizes, *(numbers[place] for place, *_ in groups))
        return replace(kernel, code=kernel.template.filled(operands, prologue), sizes=sizes)

"""The bodies of the loops and branches that Python runs, since they carry sequences, optionals or strings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.ir.control_op import ControlOp
from fusile.ir.evaluate import check_guards
from fusile.ir.inputs import TensorInfo, bind_sizes
from fusile.ir.module import Module
from fusile.runtime.executable import BoundCall, Executable
from fusile.runtime.schedule import Schedule, host_calls

_REMEMBERED_SIZES = 64


def hosted_bodies(schedule: Schedule) -> Iterator[tuple[Module, Sequence[str]]]:
    """Each with the symbols that it can see."""
    for step in host_calls(schedule):
        if isinstance(op := step.instruction.op, ControlOp):
            for body in op.modules:
                yield body, sorted({symbol.name for symbol in body.symbols}.intersection(step.known))


class Body:
    """A compiled sub-module. It sees its caller's symbols, and its parameters may bind more."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self._inputs = [TensorInfo(name, at.shape) for name, at in executable.module.parameters.items()]
        self._names = sorted(symbol.name for symbol in executable.module.symbols)
        self._launches: dict[tuple[Any, ...], BoundCall] = {}

    def __call__(self, arguments: Sequence[Any], outer: Mapping[str, int]) -> list[Any]:
        shapes = (value.shape if isinstance(value, np.ndarray | np.generic) else None for value in arguments)
        key = (*shapes, *map(outer.get, self._names))
        arguments = [np.asarray(value) if isinstance(value, np.generic) else value for value in arguments]
        if (launch := self._launches.get(key)) is None:
            sizes = {name: outer[name] for name in self._names if name in outer}
            bind_sizes(self._inputs, arguments, sizes)
            check_guards(self.executable.module.guards, sizes)
            if len(self._launches) >= _REMEMBERED_SIZES:
                self._launches.clear()
            launch = self._launches[key] = self.executable.bind(sizes)
        return launch(arguments)

"""The compiled bodies of branches and loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.ir.inputs import TensorInfo, bind_sizes
from fusile.ir.module import Module
from fusile.runtime.executable import Executable, Launch

_REMEMBERED_SIZES = 64


class Body:
    """A sub-module. It sees its caller's symbols, and its parameters may bind more."""

    def __init__(self, module: Module, compile_module: Callable[[Module], Executable]) -> None:
        self._inputs = [TensorInfo(name, at.shape) for name, at in module.parameters.items()]
        self._names = sorted(symbol.name for symbol in module.symbols)
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self.executable = compile_module(module.copy())

    def __call__(self, arguments: Sequence[Any], outer: Mapping[str, int]) -> list[Any]:
        shapes = (value.shape if isinstance(value, np.ndarray | np.generic) else None for value in arguments)
        key = (*shapes, *map(outer.get, self._names))
        arguments = [np.asarray(value) if isinstance(value, np.generic) else value for value in arguments]
        if (launch := self._launches.get(key)) is None:
            sizes = {name: outer[name] for name in self._names if name in outer}
            bind_sizes(self._inputs, arguments, sizes)
            if len(self._launches) >= _REMEMBERED_SIZES:
                self._launches.clear()
            launch = self._launches[key] = self.executable.bind(sizes)
        return launch(arguments)

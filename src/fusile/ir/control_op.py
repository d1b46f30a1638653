"""The base of loops, branches and other operators that call modules."""

from collections.abc import Callable, Sequence
from typing import Any

from fusile.ir.module import Module
from fusile.ir.op import Op

Call = Callable[[Module, Sequence[Any]], list[Any]]


class ControlOp(Op):
    """An operator that runs sub-modules. Each target supplies its own way to call one."""

    @property
    def modules(self) -> tuple[Module, ...]:
        raise NotImplementedError

    def execute(self, call: Call, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError

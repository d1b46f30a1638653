"""Putting to use what the guards promise."""

from fusile.ir.dims import Dim, Size, substitute, symbols
from fusile.ir.module import Module
from fusile.passes.runner import takes_module


@takes_module
def specialize(module: Module) -> None:
    """Where a guard says that a symbol equals another size, that size takes its place.

    Sizes that are equal in every call then compare equal, which later passes rely on to fuse and to reuse buffers.
    """
    late = {dim.symbol for instruction in module for dim in instruction.op.binds}
    solved: dict[str, Size] = {}
    for guard in module.guards:
        if guard.relation == "==" and not guard.symbols & late:
            sides = substitute(guard.right, solved), substitute(guard.left, solved)
            for symbol, value in (sides, sides[::-1]):
                if isinstance(symbol, Dim) and symbol.symbol not in symbols(value):
                    solved = {name: substitute(size, {symbol.name: value}) for name, size in solved.items()}
                    solved[symbol.name] = value
                    break
    if solved:
        guards = module.guards
        module.take_over(module.substituted(solved))
        module.guards = guards | module.guards  # calls must still be checked against what was solved

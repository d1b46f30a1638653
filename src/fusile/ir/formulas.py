"""Evaluating hundreds of sizes at once, quickly enough to do it in each call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fusile.ir.dims import Call, Size, Symbol, terms_of

Formulas = Callable[[Mapping[str, int]], list[int]]


def compile_formulas(sizes: Sequence[Size]) -> Formulas:
    """Straight-line Python in which each shared part is computed once. No name from a model enters its text."""
    symbols: list[str] = []
    lines: list[str] = []
    variables: dict[str, str] = {}

    def variable(key: str, text: Callable[[], str]) -> str:
        if key not in variables:
            expression = text()
            lines.append(f"{variables.setdefault(key, f'v{len(variables)}')} = {expression}")
        return variables[key]

    def atom_text(atom: Symbol | Call) -> str:
        if isinstance(atom, Symbol):
            symbols.append(atom.name)
            return f"values[symbols[{len(symbols) - 1}]]"
        arguments = list(map(size_text, atom.arguments))
        return (
            "{1} and {0} // {1}".format(*arguments)
            if atom.function == "//"
            else f"{atom.function}({', '.join(arguments)})"
        )

    def size_text(size: Size) -> str:
        if isinstance(size, int):
            return f"({size})"
        factors = (
            [str(factor), *(variable(x.key, partial(atom_text, x)) for x in atoms)] for atoms, factor in terms_of(size)
        )
        return variable(size.key, lambda: " + ".join(map(" * ".join, factors)))

    results = ", ".join(map(size_text, sizes))
    namespace: dict[str, Any] = {"symbols": symbols}
    exec("\n ".join(["def formulas(values):", *lines, f"return [{results}]"]), namespace)
    formulas: Formulas = namespace["formulas"]
    return formulas

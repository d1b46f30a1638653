"""The text form of a module. It is a subset of Python's syntax, which `parser` reads back."""

import base64
import keyword
from typing import Any

import numpy as np

from fusile.ir.builtins import Literal, Parameter, Return
from fusile.ir.dims import Expr, Size, Symbol, format_size
from fusile.ir.dtypes import STRING, Array, is_float, short_name
from fusile.ir.inputs import UnrankedShape
from fusile.ir.op import Instruction, Listing, Op, Wrapper
from fusile.ir.shape import CompoundShape, Shape

_SPELLED_OUT = 16  # elements; a larger literal is base64, or left out
_RESERVED = frozenset({"main", "min", "max", "inf", "nan", "assume", "Dim", "op", "dtype"})


def format_module(module: Listing, *, full: bool = False, comments: bool = True) -> str:
    """With `full` the text keeps every literal, so that it parses into an equal module."""
    printer = _Printer(full, comments)
    printer.module(module, "main")
    return "\n\n".join(["\n".join(printer.declarations)] * bool(printer.declarations) + printer.blocks) + "\n"


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in _RESERVED


class _Printer:
    def __init__(self, full: bool, comments: bool) -> None:
        self.full, self.comments = full, comments
        self.declarations: list[str] = []
        self.blocks: list[str] = []
        self.symbols: dict[Symbol, str] = {}
        self.modules: dict[Listing, str] = {}

    def module(self, module: Listing, title: str) -> None:
        names = {at: label for label, at in module.parameters.items() if _is_plain(label)}
        taken = set(names.values())
        numbered = (name for number in range(len(taken) + len(list(module))) if (name := f"v{number}") not in taken)
        header: list[str] = []
        lines: list[str] = []
        for instruction in module:
            op = instruction.op
            if isinstance(op, Return):
                lines.append(f"return {', '.join(names[result] for result in instruction.inputs)}".rstrip())
                continue
            name = names.get(instruction) or names.setdefault(instruction, next(numbered))
            if isinstance(op, Parameter) and not lines and op == Parameter(name, op.shape):
                header.append(f"{name}: {self.value(op.shape)}")
            else:
                lines.append(
                    f"{name} = {self.call(op, [names[x] for x in instruction.inputs])}{self.comment(instruction)}"
                )
        guards = [f"assume({self.size(g.left)} {g.relation} {self.size(g.right)})" for g in module.explicit_guards]
        self.blocks.append("\n    ".join([f"{title}({', '.join(header)}):", *guards, *(lines or ["pass"])]))

    def comment(self, instruction: Instruction) -> str:
        if not self.comments or isinstance(instruction.op, Literal | Parameter):
            return ""
        origins = "".join(f" {origin.name!r}" for origin in instruction.origins[:1])
        return f"  # {self.value(instruction.shape)}{origins}{' ...' * (len(instruction.origins) > 1)}"

    def call(self, op: Op, operands: list[str]) -> str:
        name, attributes = op.name, op.given_attributes
        while isinstance(op, Wrapper):
            op = attributes.pop("op")
            attributes |= op.given_attributes
        arguments = [*operands, *(f"{key}={self.value(value)}" for key, value in attributes.items())]
        if isinstance(op, Literal):
            arguments = [self.value(op.data)]
        plain = all(part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
        return f"{name if plain else f'op[{name!r}]'}({', '.join(arguments)})"

    def value(self, value: Any) -> str:
        match value:
            case CompoundShape():
                return f"{type(value).__name__}({', '.join(map(self.value, value.parts))})"
            case UnrankedShape():
                return repr(value)
            case Shape():
                dims, strides = (", ".join(map(self.size, sizes)) for sizes in (value.dims, value.strides))
                text = f"{short_name(value.dtype)}[{dims or '()'}]"
                return text if value == Shape(value.dtype, value.dims) else f"{text}.strided({strides})"
            case Expr():
                return self.size(value)
            case np.dtype():
                return f"dtype.{short_name(value)}"
            case np.ndarray():
                return f"{self.value(Shape.of(value))}({self.contents(value)})"
            case tuple():
                return f"[{', '.join(map(self.value, value))}]"
            case Literal():
                return f"literal({self.value(value.data)})"
            case Listing():
                if value not in self.modules:
                    self.module(value, self.modules.setdefault(value, f"body{len(self.modules)}"))
                return self.modules[value]
        return repr(value)

    def contents(self, data: Array) -> str:
        if data.dtype == STRING or (data.size <= _SPELLED_OUT and data.dtype.kind != "c"):
            if not is_float(data.dtype):
                return ", ".join(map(repr, data.ravel().tolist()))
            words = [str(item) if data.itemsize >= 4 else repr(float(item)) for item in data.flat]
            if np.array([float(word) for word in words]).astype(data.dtype).tobytes() == data.tobytes():
                return ", ".join(words)
        return repr(base64.b64encode(data.tobytes())) if self.full else "..."

    def size(self, size: Size) -> str:
        return format_size(size, self.symbol)

    def symbol(self, symbol: Symbol) -> str:
        if symbol not in self.symbols:
            name = symbol.name if _is_plain(symbol.name) and not symbol.name.startswith("body") else "size"
            while name in self.symbols.values():
                name += str(len(self.symbols))
            self.symbols[symbol] = name
            if symbol != Symbol(name):
                limits = {"min": symbol.min or None, "max": symbol.max, "optimals": list(symbol.optimals) or None}
                given = "".join(f", {key}={value}" for key, value in limits.items() if value is not None)
                self.declarations.append(f"{name} = Dim({symbol.name!r}{given})")
        return self.symbols[symbol]

"""Reading the text form. Python's own parser gives the tree, of which nothing is ever executed."""

import ast
import base64
import math
import operator
import re
import textwrap
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.builtins import Literal
from fusile.ir.dims import Dim, all_static, floor_divide, maximum, minimum
from fusile.ir.dtypes import Array, from_short_name
from fusile.ir.guards import Guard
from fusile.ir.inputs import UnrankedShape
from fusile.ir.module import Instruction, Module
from fusile.ir.op import make_op
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape, TupleShape, as_sizes

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Dim": Dim,
    "min": minimum,
    "max": maximum,
    "literal": Literal,
    **{kind.__name__: kind for kind in (TupleShape, SequenceShape, OptionalShape, MapShape)},
}
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_divide,
}
_MALFORMED = (
    FusileError,
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    MemoryError,
)


def parse_module(text: str) -> Module:
    parser = _Parser()
    try:
        source = re.sub(r"^(?=\w+\(.*:\s*(#.*)?$)", "def ", textwrap.dedent(text), flags=re.MULTILINE)
        for statement in ast.parse(source).body:
            parser.definition(statement)
    except SyntaxError as error:
        raise FusileError(f"Line {error.lineno} of the program: {error.msg}.") from None
    except _MALFORMED as error:
        raise FusileError(f"Line {parser.line} of the program: {str(error).rstrip('.')}.") from None
    if not isinstance(main := parser.globals.get("main"), Module):
        raise FusileError("The program has no module called 'main'.")
    return main


def _unexpected(node: ast.AST) -> FusileError:
    return FusileError(f"{textwrap.shorten(ast.unparse(node), 60)!r} makes no sense here")


class _Parser:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
        self.line = 1

    def definition(self, statement: ast.stmt) -> None:
        self.line = statement.lineno
        match statement:
            case ast.Assign([ast.Name(name)], value):
                self.globals[name] = self.value(value)
            case ast.FunctionDef(name, ast.arguments(args=parameters), body):
                module = Module()
                names = {at.arg: module.add_parameter(at.arg, self.value(at.annotation or at)) for at in parameters}
                for line in body:
                    self.statement(line, module, names)
                self.globals[name] = module
            case _:
                raise _unexpected(statement)

    def statement(self, statement: ast.stmt, module: Module, names: dict[str, Instruction]) -> None:
        self.line = statement.lineno
        match statement:
            case ast.Assign([ast.Name(name)], value):
                names[name] = self.instruction(value, module, names)
            case ast.Return(value):
                results = value.elts if isinstance(value, ast.Tuple) else [value] if value else []
                module.add_return([self.instruction(result, module, names) for result in results])
            case ast.Expr(ast.Call(ast.Name("assume"), [ast.Compare(left, [ast.Eq() | ast.LtE() as test], [right])])):
                sides = as_sizes(map(self.value, (left, right)), "sides")
                module.assume(Guard(sides[0], "==" if isinstance(test, ast.Eq) else "<=", sides[1]))
            case ast.Pass():
                pass
            case _:
                raise _unexpected(statement)

    def instruction(self, node: ast.expr, module: Module, names: dict[str, Instruction]) -> Instruction:
        match node:
            case ast.Name(name):
                if name not in names:
                    raise FusileError(f"{name!r} is not defined")
                return names[name]
            case ast.Call(ast.Name("literal")):
                return module.add_instruction(self.value(node))
            case ast.Call(function, operands, keywords):
                quoted = isinstance(function, ast.Subscript) and ast.unparse(function.value) == "op"
                name = self.value(function.slice) if quoted else ast.unparse(function)  # type: ignore[attr-defined]
                inputs = [self.instruction(operand, module, names) for operand in operands]
                return module.add_instruction(make_op(name, **self.keywords(keywords)), *inputs)
        raise _unexpected(node)

    def keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        return {str(keyword.arg): self.value(keyword.value) for keyword in keywords}

    def value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self.globals[name] if name in self.globals else Dim(name)
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand)
            case ast.BinOp(left, function, right) if type(function) in _ARITHMETIC:
                return _ARITHMETIC[type(function)](*as_sizes(map(self.value, (left, right)), "operands"))
            case ast.Attribute(ast.Name("dtype"), name):
                return from_short_name(name)
            case ast.Subscript(ast.Name(name), ast.Constant(EllipsisType())):
                return UnrankedShape(from_short_name(name))
            case ast.Subscript(ast.Name(name), index):
                dims = self.value(index)
                return Shape(from_short_name(name), dims if isinstance(dims, tuple) else [dims])
            case ast.Call(ast.Attribute(base, "strided"), strides):
                shape = self.value(base)
                return Shape(shape.dtype, shape.dims, map(self.value, strides))
            case ast.Call(ast.Subscript() as shape, contents):
                return _array(self.value(shape), list(map(self.value, contents)))
            case ast.Call(ast.Name(name), arguments, keywords) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self.value, arguments), **self.keywords(keywords))
        raise _unexpected(node)


def _array(shape: Shape, contents: list[Any]) -> Array:
    if shape.dynamic:
        raise FusileError(f"a literal has fixed sizes, unlike {shape}")
    if contents == [...]:
        raise FusileError("a literal's contents were left out; `Program.to_text` keeps them")
    encoded = shape.is_numeric and len(contents) == 1 and isinstance(contents[0], bytes)
    flat = np.frombuffer(base64.b64decode(contents[0]), shape.dtype) if encoded else np.array(contents, shape.dtype)
    return flat.reshape(all_static(shape.dims))

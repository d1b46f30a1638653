"""Models, programs and plain data as a section of an archive.

A section is a JSON list of records, and its value is that of the last. A record is null, a boolean, an integer, a
string, or a list of a kind and the numbers of earlier records. Equal values share a record, so a deep model's layers
cost little more than one. Reading calls only the builders below.

Saved files hold these kinds, so each must stay readable for good. Only the "lowered" ones may change.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.frontends.onnx.graph import AttributeReference, Function, Graph, Model, Node
from fusile.ir.dims import Call, Dim, Expr, Symbol, polynomial
from fusile.ir.dtypes import STRING, UINT8, Array, as_dtype
from fusile.ir.guards import Guard
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.module import Instruction, Module, Origin
from fusile.ir.op import FACTORIES, Op, all_factories, make_op
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape, TupleShape
from fusile.ops.custom import Custom
from fusile.storage.archive import Archive, Writer

# A kind's parts are these fields, which are also the arguments of its class.
_STRUCTURES: dict[type, tuple[str, Sequence[str]]] = {
    Model: ("model", ["graph", "opsets", "functions", "metadata", "header", "overridable"]),
    Function: ("function", ["body", "opsets", "defaults"]),
    Graph: ("graph", ["inputs", "outputs", "nodes", "weights"]),
    Node: ("node", ["domain", "kind", "name", "inputs", "outputs", "attributes", "overload"]),
    AttributeReference: ("reference", ["name"]),
    TensorInfo: ("tensor", ["name", "shape"]),
    Shape: ("shape", ["dtype", "dims", "strides"]),
    UnrankedShape: ("unranked", ["dtype"]),
    Symbol: ("symbol", ["name", "min", "max", "optimals"]),
    Call: ("call", ["function", "arguments"]),
    Guard: ("guard", ["left", "relation", "right", "complaint", "source"]),
    Origin: ("origin", ["kind", "name"]),
}
_COMPOUNDS: dict[type, str] = {
    TupleShape: "tuple shape",
    SequenceShape: "sequence",
    OptionalShape: "optional",
    MapShape: "map",
}


def write_section(writer: Writer, name: str, value: Any, *, lowered: bool = False) -> None:
    """With `lowered`, modules keep their shapes: they are read faster, but only by the same code."""
    encoder = _Encoder(writer, lowered)
    encoder.number(value)
    writer.sections[name] = writer.add(json.dumps(list(encoder.records), separators=(",", ":")).encode())


def read_section(archive: Archive, name: str, *, lowered: bool = False) -> Any:
    """With `lowered`, shapes are believed and all arrays lie in one block. Otherwise each can be freed by itself."""
    with archive.parsing():
        records = json.loads(archive.read(archive.sections[name]).tobytes())
        builders: dict[str, Callable[..., Any]] = {**_BUILDERS, "blob": archive.read}
        if lowered:
            builders |= _lowered_builders()
            blobs = [records[record[1]] for record in records if type(record) is list and record[0] == "blob"]
            builders["blob"] = dict(zip(blobs, archive.read_together(blobs), strict=True)).__getitem__
        values: list[Any] = []
        for record in records:
            if type(record) is list:
                kind, *parts = record
                record = builders[kind](*[values[part] for part in parts])
            values.append(record)
        return values[-1]


class _Blob(int):
    """The number of one in the archive."""


class _Encoder:
    def __init__(self, writer: Writer, lowered: bool) -> None:
        self.writer, self.lowered = writer, lowered
        self.records: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._seen: dict[Hashable, tuple[int, Any]] = {}  # holding a value keeps its identity from being reused
        self._places: dict[int, dict[Instruction, int]] = {}  # for each module, by its identity

    def number(self, value: Any) -> int:
        if value is None or type(value) in (bool, int, str):
            return self._share((type(value), value), value)
        key = value if type(value) in (Shape, Expr, Dim) else id(value)  # a program has thousands of equal ones
        if not (seen := self._seen.get(key)):
            kind, parts = self._taken_apart(value)
            record = (kind, *map(self.number, parts))
            seen = self._seen[key] = self._share(record, record), value
        return seen[0]

    def _share(self, key: Any, record: Any) -> int:
        if (number := self._numbers.setdefault(key, len(self.records))) == len(self.records):
            self.records.append(record)
        return number

    def _taken_apart(self, value: Any) -> tuple[str, Iterable[Any]]:
        if structure := _STRUCTURES.get(type(value)):
            return structure[0], [getattr(value, field) for field in structure[1]]
        if kind := _COMPOUNDS.get(type(value)):
            return kind, value.parts
        match value:
            case tuple() if self.lowered and hasattr(value, "_fields"):
                return "lowered tuple", [type(value).__module__, type(value).__name__, *value]
            case Instruction(module=Module() as module) if self.lowered:
                if id(module) not in self._places:
                    self._places[id(module)] = {at: index for index, at in enumerate(module)}
                return "lowered instruction", [module, self._places[id(module)][value]]
            case tuple():
                return "tuple", value
            case list():
                return "list", value
            case Mapping():
                return "dict", [tuple(value), tuple(value.values())]
            case Expr():
                return "size", value.terms
            case Op() if self.lowered:
                return "lowered op", [type(value).__module__, type(value).__name__, value.attributes]
            case Op():
                return "op", self._op(value)
            case Module():
                return self._module(value)
            case np.dtype():
                return "dtype", [value.name]
            case np.generic():
                return "scalar", [np.asarray(value)]
            case float():
                return "float", [value.hex()]
            case np.ndarray() if as_dtype(value.dtype) == STRING:
                return "strings", [value.shape, tuple(value.ravel().tolist())]
            case np.ndarray():
                data = np.ascontiguousarray(value, as_dtype(value.dtype)).reshape(-1).view(UINT8)
                return "array", [value.dtype, value.shape, _Blob(self.writer.add(data.data))]
            case bytes():
                return "bytes", [_Blob(self.writer.add(value))]
            case _Blob():
                return "blob", [int(value)]
        raise FusileError(f"Cannot save an attribute of type {type(value).__name__}; use numbers, strings and lists.")

    def _op(self, op: Op) -> tuple[str, dict[str, Any]]:
        if isinstance(op, Custom):
            return op.name, op.given_attributes
        if FACTORIES.get(op.mnemonic) is not type(op):
            raise FusileError(f"Cannot save the operator {type(op).__name__}, which has no name of its own.")
        return op.mnemonic, op.attributes

    def _module(self, module: Module) -> tuple[str, list[Any]]:
        place = {at: index for index, at in enumerate(module)}
        rows = [(at.op, tuple(place[operand] for operand in at.inputs), at.origins) for at in place]
        if self.lowered:
            shapes = [at.shape for at in place]
            return "lowered module", [tuple(module.parameters), list(module.guards), rows, shapes]
        return "module", [tuple(module.parameters), module.explicit_guards, rows]


_Row = tuple[Op, tuple[int, ...], tuple[Origin, ...]]


def _op(name: str, attributes: dict[str, Any]) -> Op:
    factory = all_factories().get(name)
    return factory(**attributes) if factory else make_op(name)  # which explains what is missing


@cache
def _own_class(module: str, name: str, base: type) -> Any:
    """A target's operators are imported on need."""
    kind = getattr(importlib.import_module(module), name) if module.startswith("fusile.") else None
    if not isinstance(kind, type) or not issubclass(kind, base):
        raise TypeError(f"{name!r} is not a kind of {base.__name__}")
    return kind


def _lowered_builders() -> dict[str, Callable[..., Any]]:
    listed: dict[int, list[Instruction]] = {}

    def instruction(module: Module, place: int) -> Instruction:
        return (listed.get(id(module)) or listed.setdefault(id(module), list(module)))[place]

    return {
        "lowered op": lambda module, name, attributes: _own_class(module, name, Op)(**attributes),
        "lowered tuple": lambda module, name, *fields: _own_class(module, name, tuple)(*fields),
        "lowered module": _module,
        "lowered instruction": instruction,
    }


def _module(
    parameters: Sequence[str], guards: Sequence[Guard], rows: Sequence[_Row], shapes: Sequence[Shape] | None = None
) -> Module:
    module, instructions = Module(), list[Instruction]()
    for index, (op, operands, origins) in enumerate(rows):
        inputs = tuple([instructions[operand] for operand in operands])
        at = op(*inputs) if shapes is None else _with_known_shape(op, inputs, shapes[index])
        instructions.append(module.insert(at, origins=origins))
    module.parameters = {name: module.parameters[name] for name in parameters}
    module.guards |= dict.fromkeys(guards)
    return module


def _with_known_shape(op: Op, inputs: tuple[Instruction, ...], shape: Shape) -> Instruction:
    at = Instruction.__new__(Instruction)
    at.op, at.inputs, at.shape, at.guards, at.readers, at.origins, at.module = op, inputs, shape, [], {}, (), None
    return at


def _array(dtype: np.dtype[Any], dims: tuple[int, ...], data: Array) -> Array:
    return data.view(dtype).reshape(dims)


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind: structure for structure, (kind, _) in _STRUCTURES.items()},
    **{kind: compound for compound, kind in _COMPOUNDS.items()},
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "size": lambda *terms: polynomial(terms),
    "op": _op,
    "module": _module,
    "dtype": as_dtype,
    "scalar": lambda array: array[()],
    "float": float.fromhex,
    "strings": lambda dims, items: np.array(items, STRING).reshape(dims),
    "array": _array,
    "bytes": np.ndarray.tobytes,
}

"""A model's signature and metadata, spelled as ONNX Runtime spells them."""

from dataclasses import dataclass

from fusile.ir.dims import Dim, Size
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape

_ELEMENT_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1  # for a model that has none


def node_arg(name: str, shape: Shape) -> NodeArg:
    tensor = shape.parts[0] if isinstance(shape, OptionalShape) else shape
    return NodeArg(name, type_name(shape), [_size_name(size) for size in tensor.dims])


def type_name(shape: Shape) -> str:
    if isinstance(shape, SequenceShape | OptionalShape):
        return f"{'seq' if isinstance(shape, SequenceShape) else 'optional'}({type_name(shape.parts[0])})"
    if isinstance(shape, MapShape):
        return f"map({_element_name(shape.parts[0])},{type_name(shape.parts[1])})"
    return f"tensor({_element_name(shape)})"


def _element_name(shape: Shape) -> str:
    return _ELEMENT_NAMES.get(shape.dtype.name, shape.dtype.name.replace("_", ""))


def _size_name(size: Size) -> int | str | None:
    if isinstance(size, Dim):
        return size.name or None
    return size if isinstance(size, int) else None

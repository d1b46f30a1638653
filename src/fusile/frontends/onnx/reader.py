"""Reading ONNX's protocol buffers into plain data."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import EncodeError

from fusile.errors import FusileError, MissingCompanion
from fusile.frontends.onnx.files import load_model
from fusile.frontends.onnx.graph import CLASSICAL, AttributeReference, Function, Graph, Model, Node
from fusile.frontends.onnx.limits import check_depth
from fusile.frontends.onnx.wire import LFS_POINTER
from fusile.ir.dims import Dim, Size
from fusile.ir.dtypes import STRING, Array, DType, as_dtype, is_float, is_integer
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.shape import MapShape, OptionalShape, SequenceShape, Shape

_UNKNOWN_SIZES = ("", "?", "-1", "None")
_NEWEST_OPSET = 29  # that Fusile has been checked against
_OVERRIDABLE_SINCE = 4  # before this IR version, every weight had to be listed as an input


def read_model(
    source: object, opening: Callable[[Path], None] = lambda path: None, *, folder: Path | None = None
) -> Model:
    """`source` is a path, the bytes of a file, or a ModelProto. Bytes may have external data in `folder`.

    `opening` is told of each file of external data.
    """
    if isinstance(source, onnx.ModelProto):
        return _Reader(None).model(source, {}, "The model")
    if isinstance(source, bytes | bytearray | memoryview):
        return _Reader(folder, opening).model(*load_model(bytes(source)), "The model")
    if not isinstance(source, str | os.PathLike):
        raise FusileError(f"A model is a path, bytes, an onnx.ModelProto or a Program, not a {type(source).__name__}.")
    path = Path(source)
    return _Reader(path.parent, opening).model(*load_model(path), repr(str(path)))


def read_tensor(proto: onnx.TensorProto, folder: Path) -> Array:
    return _Reader(folder).tensor(proto)


def serialized(model: object) -> bytes | None:
    """The bytes of a ModelProto, unless it is too large to have any."""
    with suppress(EncodeError, ValueError):
        return model.SerializeToString() if isinstance(model, onnx.ModelProto) else None
    return None


def element_type(code: int) -> DType:
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise FusileError(f"{code} is not an ONNX element type, as of onnx {onnx.__version__}") from None


def stash_dtype(code: int) -> DType:
    """Some exporters write a `stash_type` of 0, which ONNX Runtime takes for the default."""
    return element_type(code or onnx.TensorProto.FLOAT)


def type_code(name: str) -> int:
    if (found := onnx.TensorProto.DataType.DESCRIPTOR.values_by_name.get(name.upper())) is None:
        raise FusileError(f"{name!r} is not an ONNX element type")
    return int(found.number)


def _bits(dtype: DType) -> int:
    if is_float(dtype) or is_integer(dtype):
        return int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)
    return 8 * dtype.itemsize


def _check_names(*names: object) -> None:
    """The parser hands over as bytes what is not UTF-8."""
    for name in names:
        if not isinstance(name, str):
            raise FusileError(f"The model is damaged: the name {name!r} is not text.")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of repeated imports, the newest counts."""
    return {_domain(entry.domain): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


def _header(proto: onnx.ModelProto) -> dict[str, Any]:
    texts = {
        "producer_name": proto.producer_name,
        "domain": proto.domain,
        "description": proto.doc_string,
        "graph_name": proto.graph.name,
        "graph_description": proto.graph.doc_string,
    }
    version = {"version": proto.model_version} if proto.HasField("model_version") else {}
    return {key: text for key, text in texts.items() if isinstance(text, str)} | version


def _size(dim: onnx.TensorShapeProto.Dimension) -> Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return Dim(None if dim.dim_param in _UNKNOWN_SIZES else dim.dim_param)


def _shape(declared: onnx.TypeProto, contained: bool = False) -> Shape:
    """Within a container, a dimension's name means nothing: each item has a size of its own."""
    if declared.HasField("sequence_type"):
        return SequenceShape(_shape(declared.sequence_type.elem_type, contained=True))
    if declared.HasField("optional_type"):
        return OptionalShape(_shape(declared.optional_type.elem_type, contained=True))
    if declared.HasField("map_type"):
        values = _shape(declared.map_type.value_type)
        return MapShape(Shape(element_type(declared.map_type.key_type)), Shape(values.dtype))
    tensor = declared.tensor_type
    dtype = element_type(tensor.elem_type) if tensor.elem_type else STRING
    dims = [Dim() if contained and isinstance(size, Dim) else size for size in map(_size, tensor.shape.dim)]
    return Shape(dtype, dims) if tensor.HasField("shape") else UnrankedShape(dtype)


class _Reader:
    def __init__(self, folder: Path | None, opening: Callable[[Path], None] = lambda path: None) -> None:
        self.folder = folder
        self.depth = 0  # of the graph that is being read
        self.mapped: dict[str, Array] = {}
        self.opening = opening

    def model(self, proto: onnx.ModelProto, raw_data: Mapping[int, Array], subject: str) -> Model:
        if not proto.HasField("graph") or not proto.opset_import:
            raise FusileError(f"{subject} is truncated, empty or not an ONNX file: it lacks a graph or an opset.")
        for declared in proto.graph.input:
            if declared.type.WhichOneof("value") == "sparse_tensor_type":
                raise FusileError(f"Input {declared.name!r} is a sparse tensor, which Fusile does not take.")
        functions = {(_domain(each.domain), each.name, each.overload): self.function(each) for each in proto.functions}
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        opsets = {"com.microsoft": 1, **_opsets(proto.opset_import)}  # ONNX Runtime's optimizer may not import it
        graph = self.graph(proto.graph, raw_data)
        listed = proto.graph.input if proto.ir_version >= _OVERRIDABLE_SINCE else ()
        overridable = tuple(TensorInfo(each.name, _shape(each.type)) for each in listed if each.name in graph.weights)
        return Model(graph, opsets, functions, metadata, _header(proto), overridable)

    def graph(self, proto: onnx.GraphProto, raw_data: Mapping[int, Array]) -> Graph:
        weights = {each.name: self.tensor(each, raw_data.get(at)) for at, each in enumerate(proto.initializer)}
        weights |= {sparse.values.name: self.sparse_tensor(sparse) for sparse in proto.sparse_initializer}
        inputs = tuple(TensorInfo(each.name, _shape(each.type)) for each in proto.input if each.name not in weights)
        outputs = tuple(TensorInfo(each.name, _shape(each.type)) for each in proto.output)
        _check_names(*weights, *(name for name, _ in inputs + outputs))
        check_depth(self.depth)
        self.depth += 1
        nodes = tuple(map(self.node, proto.node))
        self.depth -= 1
        return Graph(inputs, outputs, nodes, weights)

    def function(self, proto: onnx.FunctionProto) -> Function:
        inputs, outputs = (
            tuple(TensorInfo(name, UnrankedShape(STRING)) for name in names) for names in (proto.input, proto.output)
        )
        defaults = {attribute.name: self.attribute(attribute) for attribute in proto.attribute_proto}
        return Function(
            Graph(inputs, outputs, tuple(map(self.node, proto.node))), _opsets(proto.opset_import), defaults
        )

    def node(self, proto: onnx.NodeProto) -> Node:
        read = self.table if proto.domain == CLASSICAL else self.attribute
        attributes = {attribute.name: read(attribute) for attribute in proto.attribute}
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        _check_names(proto.domain, proto.op_type, proto.name, proto.overload, *inputs, *outputs, *attributes)
        return Node(_domain(proto.domain), proto.op_type, proto.name, inputs, outputs, attributes, proto.overload)

    def attribute(self, proto: onnx.AttributeProto) -> Any:
        if proto.ref_attr_name:
            return AttributeReference(proto.ref_attr_name)
        return self.plain(onnx.helper.get_attribute_value(proto))

    def table(self, proto: onnx.AttributeProto) -> Any:
        """A list as an array, since a forest's have millions of items."""
        for items, dtype in ((proto.ints, np.int64), (proto.floats, np.float32)):
            if items:
                return np.array(items, dtype)
        if proto.strings:
            return np.fromiter(map(cache(self.plain), proto.strings), STRING)
        return self.attribute(proto)

    def plain(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self.plain, value))
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto():
                return self.tensor(value)
            case onnx.SparseTensorProto():
                return self.sparse_tensor(value)
            case onnx.GraphProto():
                return self.graph(value, {})
            case onnx.TypeProto():
                return _shape(value)
        return value

    def tensor(self, proto: onnx.TensorProto, data: Array | None = None) -> Array:
        """`data` is the `raw_data`, if that was left out."""
        if min(proto.dims, default=0) < 0:
            raise FusileError(f"Tensor {proto.name!r} has a negative size: {list(proto.dims)}.")
        try:
            dtype = element_type(proto.data_type)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                data = self.external_bytes(proto, (math.prod(proto.dims) * _bits(dtype) + 7) // 8)
            elif data is None or dtype == STRING:
                return onnx.numpy_helper.to_array(proto)
            if _bits(dtype) >= 8:
                return data.view(dtype).reshape(proto.dims)
            inline = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(inline)  # it unpacks the types narrower than a byte
        except (ValueError, TypeError) as error:
            raise FusileError(
                f"The data of tensor {proto.name!r} does not fit its shape {list(proto.dims)}: {error}"
            ) from None

    def sparse_tensor(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.tensor(proto.values), self.tensor(proto.indices)
        try:
            dense = np.zeros(proto.dims, values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        except (ValueError, IndexError, TypeError, MemoryError) as error:
            raise FusileError(f"The sparse tensor {proto.values.name!r} is malformed: {error}") from None
        return dense

    def external_bytes(self, proto: onnx.TensorProto, needed: int) -> Array:
        """Mapped by us, because onnx refuses the symbolic links of Hugging Face's cache."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        subject = f"Tensor {proto.name!r} keeps its data in {location!r}"
        if self.folder is None:
            raise FusileError(f"{subject}; pass the model's path, so that this file can be found.")
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(location), PureWindowsPath(location))):
            raise FusileError(f"{subject}, which is outside the model's folder.")
        if location not in self.mapped:
            if not (self.folder / location).exists():
                raise MissingCompanion(f"{subject}, which cannot be read: there is no such file.", location)
            self.opening(self.folder / location)
            self.mapped[location] = _map_file(self.folder / location, subject)
        file = self.mapped[location]
        start = int(entries.get("offset", 0))
        end = start + int(entries.get("length", needed))
        if not 0 <= start <= end <= len(file):
            raise FusileError(f"{subject} at bytes {start} to {end}, but that file has {len(file)} bytes.")
        return file[start:end]


def _map_file(path: Path, subject: str) -> Array:
    try:
        data = np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise FusileError(f"{subject}, which cannot be read: {error.strerror}.") from None
    if data[: len(LFS_POINTER)].tobytes() == LFS_POINTER:
        raise FusileError(f"{subject}, which is a Git LFS pointer. Fetch it with `git lfs pull`.")
    return data


def predates(opset: int) -> bool:
    """Whether the installed onnx package is too old to have this opset's function bodies."""
    return onnx.defs.onnx_opset_version() < min(opset, _NEWEST_OPSET)


@cache
def _schema_with_body(kind: str, opset: int) -> tuple[onnx.defs.OpSchema, int] | None:
    """The operator's schema, and the opset of the function body to use."""
    if not 0 < opset < 2**31 or not onnx.defs.has(kind, opset):
        return None
    schema: Any = onnx.defs.get_schema(kind, opset)
    versions = sorted([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])
    usable = [version for version in versions if version <= opset] or versions[:1]
    return (schema, usable[-1]) if usable else None


def has_standard_function(kind: str, opset: int) -> bool:
    return not predates(opset) and _schema_with_body(kind, opset) is not None


def standard_function(node: Node, opset: int, inputs: Sequence[Shape | None]) -> Function:
    """The body with which the ONNX standard defines `node`."""
    found = _schema_with_body(node.kind, opset)
    assert found
    schema: Any = found[0]
    if found[1] in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(found[1])
    else:
        call = onnx.helper.make_node(node.kind, node.inputs, node.outputs)
        for name, value in node.attributes.items():
            kind = schema.attributes[name].type.value
            try:
                call.attribute.append(onnx.helper.make_attribute(name, _proto_value(value), attr_type=kind))
            except AssertionError:  # onnx's way to refuse a list where one value is due
                raise FusileError(f"its attribute {name!r} has the wrong type") from None
        types = [_type_proto(shape).SerializeToString() for shape in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(found[1], call.SerializeToString(), types)
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise FusileError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    if not body:
        raise FusileError("ONNX does not define it for these inputs and attributes")
    reader = _Reader(None)
    function = reader.function(onnx.FunctionProto.FromString(body))
    defaults = {
        name: reader.attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    return Function(function.body, {"": found[1], **function.opsets}, defaults)


def _proto_value(value: Any) -> Any:
    return onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def _type_proto(shape: Shape | None) -> onnx.TypeProto:
    if shape is None:
        return onnx.TypeProto()
    dims = [dim if isinstance(dim, int) else str(dim) for dim in shape.dims]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(shape.dtype), dims)

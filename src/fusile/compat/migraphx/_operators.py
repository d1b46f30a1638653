"""MIGraphX's operators. Most are ONNX's under other names, and go through its importers; the rest are Fusile's own."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

from fusile.builder.value import Value, constant
from fusile.builder.workspace import Attempt, Workspace
from fusile.compat.migraphx._shape import element_type, native_shape, shape
from fusile.errors import FusileError
from fusile.frontends.onnx.graph import Graph, Model, Node
from fusile.ir.builtins import Allocate, Element
from fusile.ir.dtypes import STRING
from fusile.ir.inputs import TensorInfo, UnrankedShape
from fusile.ir.module import Module
from fusile.ir.op import Op, make_op
from fusile.ops.pointwise import Convert

Builder = Callable[[Module, Sequence[Value]], Value]
Ints = tuple[int, ...]

_OPSETS = {"": 21}
_NUMBERS = itertools.count()  # a size that depends on data is named after its tensor, so no two may share a name


class PoolingMode(IntEnum):
    average = 0
    max = 1
    lpnorm = 2


def _own(op: Op) -> Builder:
    return lambda module, operands: Value(op(*(operand.instruction for operand in operands)))


def onnx_node(kind: str, **attributes: Any) -> Builder:
    def build(module: Module, operands: Sequence[Value]) -> Value:
        from fusile.frontends.onnx.importer import Scope

        result, *inputs = (TensorInfo(str(next(_NUMBERS)), UnrankedShape(STRING)) for _ in range(len(operands) + 1))
        node = Node("", kind, kind, tuple(name for name, _ in inputs), (result.name,), attributes)
        graph = Graph(tuple(inputs), (result,), (node,))
        workspace = Workspace(Attempt((), {}, None), module, outermost=True)
        value: Value = Scope(Model(graph, _OPSETS, {}, {}), workspace, _OPSETS).run(graph, operands)[0]
        return value

    return build


def _renamed(kind: str, fixed: Mapping[str, Any], names: Mapping[str, str], **attributes: Any) -> Builder:
    return onnx_node(kind, **{**fixed, **{names.get(key, key): value for key, value in attributes.items()}})


def _like(kind: str, fixed: Mapping[str, Any] | None = None, **names: str) -> Callable[..., Builder]:
    """ONNX's `kind`, with `fixed` for defaults, and with attributes renamed from MIGraphX's words to its own."""
    return partial(_renamed, kind, fixed or {}, names)


def _window(kind: str, *, padding: Ints = (), stride: Ints = (), **others: Any) -> Builder:
    """One padding for an axis stands for both of its ends."""

    def build(module: Module, operands: Sequence[Value]) -> Value:
        pads = padding * 2 if operands and len(padding) == operands[0].rank - 2 else padding
        return onnx_node(kind, pads=pads, strides=stride, **others)(module, operands)

    return build


def convolution(kind: str, *, padding: Ints = (), stride: Ints = (), dilation: Ints = (), group: int = 1) -> Builder:
    return _window(kind, padding=padding, stride=stride, dilations=dilation, group=group)


def _pooling(
    *, lengths: Ints, mode: int = PoolingMode.average, lp_order: int = 2, count_include_pad: bool = False, **others: Any
) -> Builder:
    others["kernel_shape"] = lengths
    match PoolingMode(mode):
        case PoolingMode.average:
            return _window("AveragePool", count_include_pad=count_include_pad, **others)
        case PoolingMode.max:
            return _window("MaxPool", **others)
        case PoolingMode.lpnorm:
            return _window("LpPool", p=lp_order, **others)


def _broadcast(*, out_lens: Ints, axis: int = 0) -> Builder:
    """The operand's axes begin at `axis`, where NumPy would align them at the end."""

    def build(module: Module, operands: Sequence[Value]) -> Value:
        [x] = operands
        return x.reshape(*x.dims, *[1] * (len(out_lens) - axis - x.rank)).broadcast(*out_lens)

    return build


def _pad(*, pads: Ints, value: float = 0, mode: int = 0) -> Builder:
    build = onnx_node("Pad", mode=("constant", "reflect", "edge")[mode])
    return lambda module, operands: build(module, [operands[0], constant(pads), operands[0].like(value)])


def _allocate(*, shape: shape) -> Builder:
    return _own(Allocate(native_shape(shape)))


_SAME_BUT_FOR_CASE = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Clip Cos Cosh Div Elu Equal Erf Exp Flatten Floor Gather
    GatherND Greater IsInf IsNaN Less Log Max Min Mul Neg Not Pow PRelu Relu Sigmoid Sign Sin Sinh Slice Sqrt Squeeze
    Sub Tan Tanh Unsqueeze Where"""

_FACTORIES: dict[str, Callable[..., Builder]] = {
    **{kind.lower(): _like(kind) for kind in _SAME_BUT_FOR_CASE.split()},
    **{f"reduce_{kind.lower()}": _like(f"Reduce{kind}") for kind in ("Sum", "Mean", "Prod", "Min", "Max")},
    **{f"logical_{kind.lower()}": _like(kind) for kind in ("And", "Or", "Xor")},
    **{kind.lower(): _like(kind, {"axis": 1}) for kind in ("Softmax", "LogSoftmax")},
    **{kind.lower(): _like(kind) for kind in ("ArgMax", "ArgMin")},
    "allocate": _allocate,
    "broadcast": _broadcast,
    "concat": _like("Concat", {"axis": 0}),
    "convert": lambda *, target_type="half": _own(Convert(element_type(target_type))),
    "convolution": partial(convolution, "Conv"),
    "convolution_backwards": partial(convolution, "ConvTranspose"),
    "dot": _like("MatMul"),
    "fmod": _like("Mod", {"fmod": 1}),
    "get_tuple_elem": lambda *, index=0: _own(Element(index)),
    "leaky_relu": _like("LeakyRelu"),
    "mod": _like("Mod"),
    "multibroadcast": _like("Expand", out_lens="shape"),
    "nearbyint": _like("Round"),
    "pad": _pad,
    "pooling": _pooling,
    "recip": _like("Reciprocal"),
    "reshape": _like("Reshape", dims="shape"),
    "rsqrt": lambda: lambda module, operands: 1 / onnx_node("Sqrt")(module, operands),
    "transpose": _like("Transpose", permutation="perm"),
}

_CONVOLUTION = {"padding": (0, 0), "stride": (1, 1), "dilation": (1, 1), "group": 1, "padding_mode": 0}
_DEFAULTS: dict[str, dict[str, Any]] = {  # as `values` reports them
    **{name: {"axis": 0} for name in ("concat", "gather")},
    **{name: {"axis": 1} for name in ("flatten", "softmax", "logsoftmax")},
    **{name: {"axis": 0, "select_last_index": False} for name in ("argmax", "argmin")},
    **dict.fromkeys(("convolution", "convolution_backwards"), _CONVOLUTION),
    "broadcast": {"axis": 0},
    "elu": {"alpha": 1.0},
    "gathernd": {"batch_dims": 0},
    "get_tuple_elem": {"index": 0},
    "leaky_relu": {"alpha": 0.01},
    "multibroadcast": {"out_dyn_dims": ()},
    "pad": {"value": 0.0, "mode": 0},
    "pooling": {
        "mode": PoolingMode.average,
        "padding": (0, 0),
        "stride": (1, 1),
        "dilations": (1, 1),
        "ceil_mode": False,
        "lp_order": 2,
        "padding_mode": 0,
        "dyn_global": False,
        "count_include_pad": False,
    },
    "unsqueeze": {"steps": ()},
}
_ONLY_AT_DEFAULT = ("padding_mode", "dyn_global", "steps", "out_dyn_dims")  # each default is false


class op:
    pooling_mode = PoolingMode

    def __init__(self, name: str, /, **attributes: Any) -> None:
        self._name = name
        self._attributes = {key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items()}
        self._defaults = _DEFAULTS.get(name, {})
        if name not in _FACTORIES and name != "if":
            make_op(name, **attributes)  # refuses an unknown name at once

    @staticmethod
    def _named(name: str) -> "op":
        described = op("identity")
        described._name = name
        return described

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return {key: list(x) if isinstance(x, tuple) else x for key, x in (self._defaults | self._attributes).items()}

    def _build(self, module: Module, operands: Sequence[Value]) -> Value:
        if self._name not in _FACTORIES:
            return _own(make_op(self._name, **self._attributes))(module, operands)
        attributes = dict(self._attributes)
        for key in self._defaults.keys() & _ONLY_AT_DEFAULT:
            if attributes.pop(key, None):
                raise FusileError(f"its attribute {key!r} is taken only at its default, {self._defaults[key]}")
        return _FACTORIES[self._name](**attributes)(module, operands)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, op) and (self._name, self.values()) == (other._name, other.values())

    def __repr__(self) -> str:
        attributes = ",".join(f"{key}={value}" for key, value in self._attributes.items())
        return f"{self._name}[{attributes}]" if attributes else self._name

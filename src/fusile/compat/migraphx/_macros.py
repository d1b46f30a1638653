"""Macros, each of which stands for several instructions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fusile.builder.value import Value
from fusile.compat.migraphx._operators import Builder, Ints, convolution, onnx_node
from fusile.errors import FusileError
from fusile.ir.module import Module


def _convolution(*, paddings: Ints = (), strides: Ints = (), dilations: Ints = (), group: int = 1) -> Builder:
    return convolution("Conv", padding=paddings, stride=strides, dilation=dilations, group=group)


_FACTORIES: dict[str, Callable[..., Builder]] = {
    "batchnorm": partial(onnx_node, "BatchNormalization"),
    "convolution": _convolution,
    "einsum": partial(onnx_node, "Einsum"),
    "gemm": partial(onnx_node, "Gemm"),
}


class macro:
    def __init__(self, name: str, /, **options: Any) -> None:
        if name not in _FACTORIES:
            raise FusileError(f"There is no macro {name!r}; choose from {list(_FACTORIES)}.")
        self._name, self._options = name, options

    def name(self) -> str:
        return self._name

    def options(self) -> dict[str, Any]:
        return dict(self._options)

    def _build(self, module: Module, operands: Sequence[Value]) -> Value:
        options = {key: tuple(x) if isinstance(x, list) else x for key, x in self._options.items()}
        return _FACTORIES[self._name](**options)(module, operands)

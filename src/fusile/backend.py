"""The standard `onnx.backend` interface. The module itself serves as the backend, as does the class `Backend`.

fusile.backend.prepare(model, target="ref").run([x])
onnx.backend.test.BackendTest(fusile.backend.Backend.on("ref"))
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx.backend import base

from fusile import api
from fusile.errors import FusileError
from fusile.ir.dtypes import as_dtype
from fusile.runtime.engine import Engine

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_COMPILE_OPTIONS = frozenset(api.compile.__kwdefaults__ or ())


class BackendRep(base.BackendRep):
    """A compiled model."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._outputs = base.namedtupledict("Outputs", [name for name, _ in engine.outputs])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the order of the model's inputs, or one array. Results go by place or by name."""
        return self._outputs(*self.engine.run(_feeds([name for name, _ in self.engine.inputs], inputs)))


class Backend(base.Backend):
    target: ClassVar[str] = "cpu"

    @classmethod
    def on(cls, target: str) -> type["Backend"]:
        """A backend with another default target, for callers that pass no options to `prepare`."""
        return type(cls.__name__, (cls,), {"target": target})

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Whether the model can be read, and Fusile has all of its operators."""
        try:
            api.open_source(model)
        except FusileError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Passes `target` and the other options of `fusile.compile` on. Those meant for other backends are ignored."""
        if not cls.supports_device(device):
            raise FusileError(f"The device must be 'CPU', not {device!r}.")
        known = {key: value for key, value in options.items() if key in _COMPILE_OPTIONS}
        return BackendRep(api.compile(model, options.get("target", cls.target), **known))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at the opset that the option `opset_version` gives, or else the newest."""
        given = _feeds([name for name in node.input if name], inputs)
        feeds = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(as_dtype(x.dtype)), x.shape)
            for name, x in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, feeds, device, **options)


def _feeds(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise FusileError(f"The model takes {list(names)}, not {len(values)} inputs.")
    return dict(zip(names, values, strict=False))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

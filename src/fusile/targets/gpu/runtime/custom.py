"""Custom operators that work on device tensors."""

from collections.abc import Sequence

from fusile.errors import FusileError
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.ops.custom import Custom
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.runtime.device import Device, DeviceTensor


def is_device_custom(at: Instruction) -> bool:
    native = all(shape.dtype in TYPES for shape in (at.shape, *at.input_shapes))
    return isinstance(at.op, Custom) and at.op.definition.runs_on_offload_target and native


def compute_on_device(op: Custom, operands: Sequence[DeviceTensor], device: Device) -> DeviceTensor:
    """The operand that it overwrites is a copy. So is the result, which may be a tensor that the operator keeps."""
    shapes = [Shape(x.dtype, x.shape) for x in operands]
    aliases = op.overwritable(*shapes)
    tensors = [(x.copy() if at in aliases else x).tensor for at, x in enumerate(operands)]

    def received(result: object) -> DeviceTensor:
        if not isinstance(tensor := device.adopt(result), DeviceTensor):
            raise FusileError(f"it must return a device tensor, not {type(result).__name__}")
        return tensor

    return op.computed(shapes, tensors, received).copy()

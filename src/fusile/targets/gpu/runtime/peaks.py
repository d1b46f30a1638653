"""What the GPU can do right now, as the target's own kernels measure it."""

from collections.abc import Callable

from fusile.ir.dims import static
from fusile.ir.dtypes import DType
from fusile.ir.module import Module
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Add
from fusile.runtime.executable import Event, Executable
from fusile.targets import Limits

_SIDE, _ROUNDS = 4096, 5


def measure_limits(compile_module: Callable[[Module], Executable], dtype: DType) -> Limits:
    """A large product in `dtype`, and a sum of tensors that no cache holds."""

    def fastest(op: Op, shape: Shape) -> float:
        module, events = Module(), list[Event]()
        module.add_instruction(op, module.add_parameter("a", shape), module.add_parameter("b", shape))
        launch, ones = compile_module(module).bind({}), shape.empty()
        ones[...] = 1
        for _ in range(_ROUNDS):
            launch([ones, ones], events.append)
        return min(event.seconds for event in events)

    long = Shape("float32", [4 * _SIDE * _SIDE])
    flops = 2 * _SIDE**3 / fastest(MatMul(), Shape(dtype, [_SIDE, _SIDE]))
    return Limits(flops / 1e9, 3 * static(long.bytes) / fastest(Add(), long) / 1e9)

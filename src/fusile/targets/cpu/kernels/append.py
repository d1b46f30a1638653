"""The kernel that grows a cache."""

from fusile.ops.cache import Append
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.registry import kernel


@kernel(Append)
def append(k: Kernel, op: Append, result: Tensor, cache: Tensor, part: Tensor) -> None:
    k.fail_if(k.index(op.start + part.dims[op.axis]) > cache.dims[op.axis])
    place = result.part(op.axis, op.start, part.dims[op.axis])
    for at in k.elements(place):
        place[at] = part[at]

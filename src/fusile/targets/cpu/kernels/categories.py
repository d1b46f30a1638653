"""The kernel that refuses unknown categories."""

from fusile.ops.categories import KnownCategory
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.registry import kernel


@kernel(KnownCategory)
def known_category(k: Kernel, op: KnownCategory, result: Tensor, places: Tensor, x: Tensor) -> None:
    for at in k.elements(result):
        result[at] = place = places[at]
        k.fail_if(place >= op.count)

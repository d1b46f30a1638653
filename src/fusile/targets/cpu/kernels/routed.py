"""Products in which each row names its matrix. An expert that no row names is never read."""

from fusile.ir.dims import maximum, minimum
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.codegen.value import Value
from fusile.targets.cpu.kernels.blocked import BlockedProduct, Split
from fusile.targets.cpu.kernels.dequantizing_products import DequantizingProduct
from fusile.targets.cpu.kernels.epilogue import Epilogue
from fusile.targets.cpu.kernels.gather import checked_index
from fusile.targets.cpu.kernels.products import PackedProduct
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.ops.packed_quantized import PackedDequantizingMatMul
from fusile.targets.cpu.ops.routed import RoutedMatMul


@kernel(RoutedMatMul)
def routed_matmul(k: Kernel, op: RoutedMatMul, result: Epilogue, a: Tensor, experts: Tensor, *stacks: Tensor) -> None:
    """A run is neighbouring rows of one expert. A task takes a few panels, for the runs that start in its stripe.

    Neighbouring tasks share their columns, so threads have equal work however the rows are routed.
    """

    def product_for(expert: Value) -> BlockedProduct:
        panels = [stack.at(expert) for stack in stacks]
        if isinstance(inner := op.product, PackedDequantizingMatMul):
            return DequantizingProduct(k, inner, result, a, panels)
        return PackedProduct(k, inner, result, a, panels[0], 0)

    rows, count, any_product = a.dims[0], stacks[0].dims[0], product_for(k.index(0))
    stripes, across = Split(rows, minimum(rows, maximum(count, 1))), any_product.column_blocks
    with k.parallel([across.blocks, stripes.blocks], any_product.cost) as (column_block, stripe):
        first, last = stripes.bounds(stripe)
        with k.loop(last, start=first) as start:
            expert = experts[(start,)]
            with k.when(start.equals(0) | ~expert.equals(experts[((start - 1).at_least(0),)])):
                product = product_for(checked_index(k, expert, count, from_end=False)).for_short_blocks()
                end, panels = _end_of_run(k, experts, start), across.bounds(column_block)
                with k.loop(end, start=start, step=product.height) as row:
                    product.write_block([], row, (end - row).at_most(product.height), *panels, then=panels[0])


def _end_of_run(k: Kernel, experts: Tensor, start: Value) -> Value:
    end = k.var(start)
    with k.forever() as leave_if:
        end.value += 1
        leave_if(end.value >= experts.dims[0])
        leave_if(~experts[(end.value,)].equals(experts[(start,)]))
    return end.value

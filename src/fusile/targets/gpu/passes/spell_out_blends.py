"""Blends as the gathers, products and sums that the GPU has kernels for."""

from fusile.builder.value import Value, iota, where
from fusile.ir.dims import product
from fusile.ir.dtypes import INT64
from fusile.ir.module import Instruction, Module
from fusile.ops.blend import Blend
from fusile.passes.rewriting import rewrite, rule


@rule(Blend)
def _spell_out(at: Instruction) -> Instruction:
    """The taps of each spatial axis get a leading axis of their own, and broadcasting makes the corners."""
    images, *tables = map(Value, at.inputs)
    batch, *spatial, channels = images.dims
    corners = range(len(spatial))
    row = iota(batch).unsqueeze(*range(1, len(at.dims) - 1))
    inside, weight = row.equals(row), tables[1].like(1)
    for axis, size in enumerate(spatial):
        index, own = (x.unsqueeze(*(other for other in corners if other != axis)) for x in tables[2 * axis :][:2])
        nearest = (index := index.astype(INT64)).at_least(0).at_most(size - 1)
        row, inside, weight = row * size + nearest, inside & index.equals(nearest), weight * own
    pixels = images.reshape(batch * product(spatial), channels).gather(row).astype(at.dtype)
    return (where(inside.unsqueeze(-1), pixels, 0) * weight.unsqueeze(-1)).sum(*corners).squeeze(*corners).instruction


def spell_out_blends(module: Module) -> None:
    rewrite(module, [_spell_out])

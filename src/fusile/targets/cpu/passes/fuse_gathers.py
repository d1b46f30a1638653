"""A chain reads the rows of a gather where they lie: those of a bag of embeddings, or the neighbours in a resize."""

from fusile.ir.builtins import Literal, Return
from fusile.ir.dims import product, typical
from fusile.ir.evaluate import fold
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import broadcast_dims
from fusile.ops.fused import Fused
from fusile.ops.indexing import Gather
from fusile.ops.pointwise import Copy, Pointwise
from fusile.ops.reduce import Reduce
from fusile.ops.views import Reshape
from fusile.passes.fuse.grouping import enclosed
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.kernels.writing import has_kernel
from fusile.targets.cpu.ops.lookup import CheckIndices, Lookup

_LEAST_RUN = 8  # elements that lie together in the table, so that a vector is one load


def _may_join(x: Instruction, chain: Instruction) -> bool:
    if type(x.op) is not Gather or len(x.readers) > 1 or not has_kernel(x):
        return False
    table, axis = x.inputs[0], x.op.axis
    run = product(table.dims[inner] for inner in table.shape.order[table.shape.order.index(axis) + 1 :])
    return typical(run) >= _LEAST_RUN and x.dims == broadcast_dims(*(each.dims for each in chain.inputs))


def _as_lookup(gather: Instruction) -> Instruction:
    assert isinstance(gather.op, Gather)
    (table, indices), axis = gather.inputs, gather.op.axis
    checked = gather.reading(indices, op=CheckIndices(axis, table.dims[axis]))
    if isinstance(indices.op, Literal):
        checked = fold(checked, [indices.op.data]) or checked
    return gather.reading(
        table, Reshape((*indices.dims, *[1] * (table.shape.rank - 1 - axis)))(checked), op=Lookup(axis)
    )


@rule(Fused, Pointwise, Reduce)
def _take_in(chain: Instruction) -> Instruction | None:
    if isinstance(chain.op, Copy) or (isinstance(chain.op, Fused) and chain.op.anchor) or not has_kernel(chain):
        return None
    if isinstance(chain.op, Fused) and any(isinstance(at.op, Lookup) for at in chain.op.body):
        return None
    if not (lookups := {x: _as_lookup(x) for x in chain.inputs if _may_join(x, chain)}):
        return None
    body = (chain.op if isinstance(chain.op, Fused) else Fused.of(chain.op, chain.input_shapes)).body
    copies = {at: lookups.get(x, x) for at, x in zip(body.parameters.values(), chain.inputs, strict=True)}
    steps = [at for at in body if at not in copies and not isinstance(at.op, Return)]
    for at in steps:
        copies[at] = chain.reading(*(copies[x] for x in at.inputs), op=at.op)
    members, order = [*lookups.values(), *(copies[at] for at in steps)], chain.result_shapes[0].order
    return enclosed(members, lambda whole: Fused(whole, order), [copies[at] for at in body.results])


def fuse_gathers(module: Module) -> None:
    rewrite(module, [_take_in])

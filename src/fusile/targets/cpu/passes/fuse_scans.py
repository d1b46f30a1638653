"""A small scan, such as a recurrent layer, as one kernel. A thread takes all steps of its rows, with no barrier."""

from collections.abc import Sequence
from math import prod

from fusile.ir.builtins import Element, Literal, Parameter, Return
from fusile.ir.control_op import ControlOp
from fusile.ir.dims import product, typical
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Dims, Shape, TupleShape
from fusile.ops.control import Scan
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor, MatMul
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce
from fusile.ops.views import Slice
from fusile.passes.runner import Pass, run_passes
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.kernels.writing import has_kernel
from fusile.targets.cpu.ops.fused_scan import FusedScan
from fusile.targets.cpu.ops.stages import product_in

_CACHE_SHARE = 0.6  # of the second-level cache. A step that needs more is better shared out by columns


def fuse_scans(module: Module, isa: Isa, threads: int, body_passes: Sequence[Pass]) -> None:
    """`body_passes` make a body's kernels, for one thread."""
    for at in module:
        if isinstance(op := at.op, Scan) and _is_regular(at, module) and _suits_one_thread(op, isa, threads):
            run_passes(body := op.body.copy(), body_passes)
            if _keeps_rows_apart(body, op.carried + op.scanned):
                operands = [*at.inputs[: op.carried], *at.inputs[op.carried + op.stacked :], *_literals_out_of(body)]
                _replace(module, at, FusedScan(body, op.carried, op.scanned, threads)(*operands))


def _is_regular(at: Instruction, module: Module) -> bool:
    """All steps have the same sizes, and those are known to be right."""
    op = at.op
    assert isinstance(op, Scan)
    shapes, parameters = at.input_shapes, [x.shape for x in op.body.parameters.values()]
    if not isinstance(at.shape, TupleShape) or not all(x.is_numeric for x in (*shapes, *at.shape.parts)):
        return False
    states, starts, rest = op.split(shapes)
    given = [*states, *(Shape(x.dtype, x.dims[1:]) for x in rest[: op.scanned]), *rest[op.scanned :]]
    wanted = [*states, *(Shape(x.dtype, x.dims[1:]) for x in starts)]
    fitting = _kinds(given) == _kinds(parameters) and _kinds(wanted) == _kinds([x.shape for x in op.body.results])
    plain = all(x.dims[0] == 0 for x in starts) and all(isinstance(reader.op, Element) for reader in at.readers)
    return bool(states) and fitting and plain and not op.binds and all(g in module.guards for g in op.body.guards)


def _kinds(shapes: Sequence[Shape]) -> list[Shape]:
    return [shape.as_standard() for shape in shapes]


def _suits_one_thread(op: Scan, isa: Isa, threads: int) -> bool:
    """Either the weights of a row stay in a core's cache, or each thread can have weights of its own."""
    if any(isinstance(at.op, ControlOp | Anchor) and not isinstance(at.op, MatMul) for at in op.body):
        return False
    state, matrices = op.body.results[0], [at.inputs[1] for at in op.body if isinstance(at.op, MatMul)]
    elements = sum(typical(product(dims)) for dims in (state.dims[-1:], *(x.dims[-2:] for x in matrices)))
    stacked = min((prod(map(typical, x.dims[:-2])) for x in matrices), default=1)
    return elements * state.dtype.itemsize <= _CACHE_SHARE * isa.second_cache or stacked >= threads


def _keeps_rows_apart(body: Module, varying: int) -> bool:
    """Whether the body can run on any part of the states' leading axes. The first `varying` parameters change."""
    state, constant = body.results[0], list(body.parameters.values())[varying:]
    if not state.dims or any(x.dims[:-1] != state.dims[:-1] or not x.inputs or x.viewed for x in body.results):
        return False

    def fits(dims: Dims) -> bool:
        pairs = zip(reversed(dims[:-1]), reversed(state.dims[:-1]), strict=False)
        return len(dims) <= len(state.dims) and all(dim in (1, whole) for dim, whole in pairs)

    def works_on_rows(at: Instruction) -> bool:
        if isinstance(at.op, Parameter | Literal | Element | Return):
            return True
        operands = list(at.inputs)
        if found := product_in(at):
            operands = [x for x in operands if x is not found.right and x not in found.factors]
            known = found.right in constant or isinstance(found.right.op, Literal)
            alone = known and found.op.repeat == 1 and found.left.dims[:-1] == at.dims[:-1] == state.dims[:-1]
        elif isinstance(at.op, Slice):
            alone = at.op.axes == (at.shape.rank - 1,) and not at.op.steps
        else:
            steps = [x for x in at.op.body if x.inputs and x.readers] if isinstance(at.op, Fused) else [at]
            alone = all(x.op.pure and (isinstance(x.op, Pointwise) or _reduces_last_axis(x)) for x in steps)
        shapes = (*at.result_shapes, *(x.shape for x in operands))
        return alone and (isinstance(at.op, Slice) or has_kernel(at)) and all(fits(x.dims) for x in shapes)

    return all(map(works_on_rows, body))


def _reduces_last_axis(at: Instruction) -> bool:
    return isinstance(at.op, Reduce) and at.op.axes == (at.shape.rank - 1,)


def _literals_out_of(body: Module) -> list[Instruction]:
    """They become its last parameters, since a kernel gets weights by their address."""
    literals = [at for at in body if isinstance(at.op, Literal)]
    for at in literals:
        body.substitute(at, Parameter(f"#{len(body.parameters)}", at.shape)())
    return [at.op() for at in literals]


def _replace(module: Module, scan: Instruction, kernel: Instruction) -> None:
    module.insert(kernel, scan, scan.origins)
    for reader in list(scan.readers):
        module.substitute(reader, reader.op(kernel) if kernel.op.result_count > 1 else kernel)
    if scan.module:
        module.remove(scan)

"""The kernel of a fused scan: a task takes a strip of the states' rows through all steps."""

from collections.abc import Iterable

from fusile.ir.builtins import Element
from fusile.ir.dims import ceil_divide, maximum, minimum, product
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.ops.pointwise import Contiguous
from fusile.ops.views import Slice
from fusile.targets.cpu.codegen.kernel import Kernel
from fusile.targets.cpu.codegen.tensor import Tensor
from fusile.targets.cpu.kernels.fused import write_any
from fusile.targets.cpu.kernels.registry import kernel
from fusile.targets.cpu.kernels.strips import Strip
from fusile.targets.cpu.ops.fused_scan import FusedScan

_MOST_ROWS = 48
_FLOPS_PER_ELEMENT = 32  # that take as long as one element of a simple kernel


@kernel(FusedScan)
def fused_scan(k: Kernel, op: FusedScan, *tensors: Tensor) -> None:
    results, operands = tensors[: op.result_count], tensors[op.result_count :]
    parameters, leading, steps = list(op.body.parameters.values()), results[0].dims[:-1], operands[op.carried].dims[0]
    groups, rows = leading[:-1], product(leading[-1:])
    wanted = maximum(ceil_divide(op.least_tasks, maximum(product(groups), 1)), ceil_divide(rows, _MOST_ROWS))
    height = ceil_divide(rows, maximum(minimum(wanted, rows), 1))
    strips = ceil_divide(rows, maximum(height, 1))
    flops = op.flops(results[0].shape, *(x.shape for x in operands))
    work = flops // _FLOPS_PER_ELEMENT + steps * results[0].shape.elements
    with k.parallel([*groups, strips], work // maximum(product(groups) * strips, 1)) as (*group, number):
        # The last strip overlaps the one before, so that all have one height and one set of kernels.
        strip = Strip([*group, (number * height).at_most(rows - height)], [*[1] * len(group), height], group)
        states = {at: _scratch(k, strip, at.shape) for at in parameters[: op.carried]}
        _copy(k, states.values(), map(strip.of, operands))
        with k.loop(steps) as step:
            given = enumerate(operands[op.carried :])
            outside = {parameters[op.carried + at]: x.at(step) if at < op.scanned else x for at, x in given}
            new = _write_step(k, op.body, strip, dict(states), outside)
            _copy(k, [*states.values(), *(strip.of(stack.at(step)) for stack in results[op.carried :])], new)
        _copy(k, map(strip.of, results[: op.carried]), states.values())


def _scratch(k: Kernel, strip: Strip, whole: Shape) -> Tensor:
    lengths = strip.lengths[len(strip.lengths) - len(whole.dims[:-1]) :]
    dims = (1 if dim == 1 else length for dim, length in zip(whole.dims, lengths, strict=False))
    return k.scratch(whole.dtype, *dims, *whole.dims[-1:])


def _copy(k: Kernel, targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=False):
        write_any(k, Contiguous(), target, source)


def _write_step(
    k: Kernel, body: Module, strip: Strip, own: dict[Instruction, Tensor], outside: dict[Instruction, Tensor]
) -> list[Tensor]:
    """`own` holds the strip's part of a value, and `outside` all of one. Returns the results."""
    for at in body:
        if not at.inputs or not at.readers or isinstance(at.op, Element):
            continue
        operands = [own[x] if x in own else strip.operand(at, x, outside[x]) for x in at.inputs]
        if isinstance(at.op, Slice):
            own[at] = operands[0].part(at.shape.rank - 1, at.op.starts[0], at.dims[-1])
            continue
        written = [_scratch(k, strip, shape) for shape in at.result_shapes]
        write_any(k, at.op, *written, *operands)
        own[at] = written[0]
        own.update((reader, written[reader.op.index]) for reader in at.readers if isinstance(reader.op, Element))
    return [own[result] for result in body.results]

"""From a lowered instruction to its kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusile.ir.dims import Size, maximum, symbols, value_of
from fusile.ir.dtypes import INT32, INT64, DType
from fusile.ir.module import Instruction
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.fused import Fused
from fusile.ops.matmul import Anchor
from fusile.ops.memory import unwrapped
from fusile.ops.pointwise import Pointwise
from fusile.ops.reduce import Reduce
from fusile.ops.window import Convolution
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.codegen.kernel import Kernel, Phase, Pointer
from fusile.targets.gpu.codegen.tensor import Tensor, extent
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.kernels.epilogue import Chain, Epilogue
from fusile.targets.gpu.kernels.pointwise import EMITTERS, may_be_quick
from fusile.targets.gpu.kernels.registry import WRITERS, Writer
from fusile.targets.gpu.kernels.windows import Channelwise
from fusile.targets.gpu.planning.plans import Plan, rounded_up

NARROW_INDICES = 1 << 30  # elements; this leaves 32 bits room for a block that hangs over the end


def has_kernel(at: Instruction) -> bool:
    op = unwrapped(at.op)
    native = all(type(shape) is Shape and shape.dtype in TYPES for shape in (*at.result_shapes, *at.input_shapes))
    return native and (isinstance(op, Reduce) or type(op) in EMITTERS or type(op) in WRITERS)


class Argument(NamedTuple):
    shape: Shape
    aligned: bool
    constant: bool
    moves: bool  # its address may differ from call to call


@dataclass(frozen=True)
class WrittenKernel:
    phases: tuple[Phase, ...]
    pointers: tuple[Pointer, ...]
    scratch: Mapping[str, Size]  # bytes, for each pointer after the tensors'
    sizes: tuple[Size, ...]  # the arguments after the pointers


class Choices(NamedTuple):
    """The plans for a range of sizes: those that round up to the same powers of two."""

    plans: tuple[Plan, ...]
    index_type: DType
    rounded_sizes: tuple[int, ...]


class Problem:
    """An operator on tensors of given shapes, the results' first. Equal layers share one, and so its kernels."""

    def __init__(self, op: Op, arguments: Sequence[Argument], arch: Arch, tf32: bool) -> None:
        self.arguments, self.arch, self.tf32 = arguments, arch, tf32
        shapes = [argument.shape for argument in arguments]
        result, operands = shapes[0], shapes[op.result_count :]
        self.op = Fused.of(op, operands) if isinstance(op, Anchor | Pointwise | Reduce) else op
        self.anchor = self.op.anchor if isinstance(self.op, Fused) else None
        self.spans = [count for shape in shapes for count in (reach(shape), shape.elements)]
        """What its indices have to count to."""
        self.symbols = op.symbols.union(symbols(*self.spans), *(shape.symbols for shape in shapes))
        op = self.op
        if isinstance(op, Fused) and self.anchor:
            outer = dict(zip(op.body.parameters.values(), operands, strict=True))
            op, operands = self.anchor.op, [outer[x] for x in self.anchor.inputs]
        depthwise = isinstance(op, Convolution) and op.is_depthwise(operands[1])
        self.writer: Writer = (Channelwise if depthwise else WRITERS[type(op)])(op, result, operands, arch, tf32)
        self.extents = [extent(path) for path in self.writer.paths]

    def choices(self, sizes: Mapping[str, int], most: int) -> Choices:
        """If there is a choice, the plainest plan comes last."""
        extents = tuple(size if isinstance(size, int) else rounded_up(value_of(size, sizes)) for size in self.extents)
        plans = self.writer.plans(*extents)[: 1 if 0 in extents else most]
        if len(plans) > 1:
            plans = [*(plan for plan in plans if plan != plans[0].plainest), plans[0].plainest]
        wide = max(value_of(count, sizes) for count in self.spans) >= NARROW_INDICES
        return Choices(tuple(plans), INT64 if wide else INT32, extents)

    def write(self, plan: Plan, index_type: DType) -> WrittenKernel:
        k = Kernel(self.arch, index_type, self.tf32)
        given = [Tensor(k, k.pointer(x.shape.dtype, x.aligned, x.moves), x.shape) for x in self.arguments]
        if isinstance(self.op, Fused):
            k.weights = {tensor.pointer: x.shape for tensor, x in zip(given, self.arguments, strict=True) if x.constant}
        if isinstance(self.op, Fused) and self.anchor:
            result, *operands = given
            tensors = dict(zip(self.op.body.parameters.values(), operands, strict=True))
            chain = Chain(k, self.anchor, self.op.body.results[0], tensors, may_be_quick(self.op.body))
            self.writer.write(k, plan, Epilogue(chain, result), *(tensors[x] for x in self.anchor.inputs))
        else:
            self.writer.write(k, plan, *given)
        phases = k.phases(self.writer.op.name, plan.warps, plan.stages)
        return WrittenKernel(phases, tuple(k.pointers), k.scratch, tuple(k.sizes))


def reach(shape: Shape) -> Size:
    """No element lies further from the first, in either direction, than this many."""
    steps = [(dim - 1) * stride for dim, stride in zip(shape.dims, shape.strides, strict=True)]
    return sum(maximum(step, -step) for step in steps) + 1

"""Products whose operands are unpacked in registers, on their way from memory to the matrix units."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusile.ir.dims import static
from fusile.ir.dtypes import FLOAT32, INT32
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.targets.gpu.codegen.kernel import Kernel
from fusile.targets.gpu.codegen.tensor import Span, Tensor, Walk, block
from fusile.targets.gpu.codegen.value import Index, Value
from fusile.targets.gpu.kernels.products import ImplicitProduct, MatrixProduct, Terms, as_right
from fusile.targets.gpu.kernels.registry import kernel
from fusile.targets.gpu.kernels.windows import centred
from fusile.targets.gpu.ops.narrow_products import CentredConvolution, CentredMatMul, Float8MatMul, NibbleMatMul
from fusile.targets.gpu.planning.plans import LEAST_DOT, Plan

_MOST_UNPACKED = 1 << 13  # weights in a block; more would not stay in registers


@kernel(Float8MatMul)
class Float8Product(MatrixProduct):
    def plans(self, stack: int, rows: int, columns: int, depth: int) -> Sequence[Plan]:
        """A thread holds the matrix units' result beside its own sum, so large blocks would spill."""
        plans = super().plans(stack, rows, columns, depth)
        return [plan for plan in plans if plan.rows * plan.columns * max(plan.depth, 64) <= 1 << 20]


@kernel(CentredMatMul)
class CentredProduct(MatrixProduct):
    def terms(self, k: Kernel, plan: Plan, spans: Sequence[Span], *operands: Tensor) -> Terms:
        blocks_at = self.blocks(k, plan, operands[0], operands[1], *spans)
        return lambda step: [(centred(left), right.load_raw()) for left, right in [blocks_at(step)]]


@kernel(CentredConvolution)
class CentredImplicitProduct(ImplicitProduct):
    def terms(self, k: Kernel, plan: Plan, spans: Sequence[Span], *operands: Tensor) -> Terms:
        x, weights, zero = operands
        blocks_at, padding = self.blocks(k, plan, x, weights, *spans), zero.load() if any(self.op.pads) else None
        return lambda step: [(centred(left, padding), right.load_raw()) for left, right in [blocks_at(step)]]


@kernel(DequantizingMatMul, NibbleMatMul)
class DequantizingProduct(MatrixProduct):
    """A block of nibbles gives two products, one from each half of the depth."""

    @property
    def parts(self) -> int:
        return 2 if isinstance(self.op, NibbleMatMul) else 1

    def _lies_in_a_group(self, plan: Plan) -> bool:
        """Whether each block does, and so has one row of scales."""
        (lines, _), (groups, _) = self.operands[1].dims, self.operands[2].dims
        deep = plan.depth // self.parts
        return groups == 1 or (self.op.group % deep == 0 and (self.parts == 1 or lines % deep == 0))

    def plans(self, stack: int, rows: int, columns: int, depth: int) -> Sequence[Plan]:
        least = LEAST_DOT * self.parts
        plans = super().plans(stack, rows, columns, max(depth, least))
        plans = [plan for plan in plans if plan.depth >= least and plan.depth * plan.columns <= _MOST_UNPACKED]
        if grouped := list(filter(self._lies_in_a_group, plans)):
            return grouped
        # Each weight brings a scale and a zero point, for which neither registers nor stages would have room.
        small = (replace(plan, stages=1) for plan in plans if plan.depth * plan.columns <= _MOST_UNPACKED // 4)
        return list(dict.fromkeys(small))

    def terms(self, k: Kernel, plan: Plan, spans: Sequence[Span], *operands: Tensor) -> Terms:
        (stack, rows, columns), last = spans, self.result.rank - 1
        a, *weights = (x.viewed(as_right(x.shape, self.result.dims)) for x in operands)
        a, (levels, scales, zeros) = a.at(stack, rows).settled(), (x.at(columns).settled() for x in weights)
        lines, groups, deep = static(levels.shape.dims[-2]), scales.shape.dims[-2], plan.depth // self.parts

        def terms_at(step: Index) -> Iterator[tuple[Value, Value]]:
            across, down = (block(k, [Walk(last - 1 + axis, lines)], step, deep, axis) for axis in (1, 0))
            stored = levels.summed_along(down).load().to(INT32)
            for part in range(self.parts):
                left = a.moved(k.index(part * lines * a.shape.strides[-1])).summed_along(across).load_raw()
                row, inside = (step * deep, None) if self._lies_in_a_group(plan) else (down.position, down.inside)
                group = Span(
                    [Walk(last - 1, groups)], 0 if groups == 1 else (row + part * lines) // self.op.group, inside
                )
                level = stored if self.parts == 1 else stored >> 4 if part else stored & 15
                weight = (level - zeros.at(group).load().to(INT32)).to(FLOAT32) * scales.at(group).load()
                yield left, k.let(k.narrowed(weight, left.dtype), "weight")

        return terms_at

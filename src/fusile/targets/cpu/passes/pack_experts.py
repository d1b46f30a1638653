"""Putting the products of a mixture of experts into the form that has a kernel."""

from fusile.ir.builtins import Allocate, Literal
from fusile.ir.dtypes import FLOAT32, is_float, working_type
from fusile.ir.module import Instruction, Module
from fusile.ir.shape import Shape
from fusile.ops.linear import GroupedMatMul
from fusile.ops.matmul import MatMul
from fusile.ops.pointwise import Convert
from fusile.ops.quantized_products import DequantizingMatMul
from fusile.ops.views import Broadcast, Reshape
from fusile.passes.quantize.fold_quantization import LEAST_GROUP
from fusile.passes.quantize.quantized_operands import Weights, constant_of, run_length
from fusile.passes.rewriting import rewrite, rule
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.ops.packed import Pack
from fusile.targets.cpu.ops.routed import RoutedMatMul
from fusile.targets.cpu.passes.pack_quantized import stored_levels
from fusile.targets.cpu.passes.pack_weights import stored_weights
from fusile.targets.cpu.planning.plans import plans_for


def pack_experts(module: Module, isa: Isa, threads: int = 1) -> None:
    """Each expert's weights are packed as those of a plain product are. Quantized ones stay narrow."""

    @rule(GroupedMatMul)
    def pack(at: Instruction) -> Instruction | None:
        if not is_float(at.dtype):
            return None
        (x, weights, experts), (rows, choices, columns), wide = at.inputs, at.dims, working_type(at.dtype)
        depth = x.dims[1]
        repeated = Broadcast((rows, choices, depth))(Reshape((rows, 1, depth))(Convert(wide)(x)))
        a, matrix = Reshape((rows * choices, depth))(repeated), Allocate(Shape(wide, (depth, columns)))()

        quantized = Weights.behind(weights) if wide == FLOAT32 else None
        group = run_length(quantized.scales.swapaxes(0, 1), quantized.zeros.swapaxes(0, 1)) if quantized else 0
        if quantized and group >= LEAST_GROUP:
            plan = plans_for(DequantizingMatMul(group=group)(a, matrix), isa, threads)[0]
            scales, zeros = quantized.scales[:, ::group], quantized.zeros[:, ::group]
            per_line, arrays = stored_levels(quantized.levels, scales, zeros, group)
            op = RoutedMatMul(columns=columns, group=group, per_line=per_line, **plan.attributes)
            stacks = [Literal(Pack(plan.microkernel.columns).evaluate(array))() for array in arrays]
        else:
            plan = plans_for(MatMul()(a, matrix), isa, threads)[0]
            op, packing = RoutedMatMul(columns=columns, **plan.attributes), Pack(plan.microkernel.columns)
            if (data := constant_of(weights)) is None:
                stacks = [packing(Convert(wide)(weights))]
            else:
                stacks = [Literal(packing.evaluate(stored_weights(data.astype(wide, copy=False), isa, None)))()]
        return Convert(at.dtype)(Reshape(at.dims)(op(a, Reshape((rows * choices,))(experts), *stacks)))

    rewrite(module, [pack])

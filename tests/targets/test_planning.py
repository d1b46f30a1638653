from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import fusile
from fusile.ops.memory import operands_of, unwrapped
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import object_code, with_callees
from fusile.targets.cpu.kernels.registry import _WRITERS
from fusile.targets.cpu.kernels.writing import write_kernel
from fusile.targets.cpu.ops.crossed import CrossedConvolution, CrossedDequantizingMatMul, CrossedMatMul
from fusile.targets.cpu.ops.integer_winograd import IntegerWinograd
from fusile.targets.cpu.planning.plans import plans_for
from fusile.targets.cpu.planning.tuning import Tuner
from tests.networks import NETWORKS
from tests.onnx_import.test_experts import call, layers, mixture
from tests.oracle import assert_same, parse_model, run_onnxruntime
from tests.programs import WIDTHS, program
from tests.targets.test_bands import block
from tests.targets.test_operators import ATTENTION
from tests.targets.test_quantized_products import block_product

OTHER_PROCESSORS = {
    "AVX-512": Isa("x86_64-unknown-linux-gnu", "skylake-avx512", "+ssse3,+avx512bw", 64, 32, 32 << 10, 1 << 20),
    "NEON": Isa("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod", 16, 32, 64 << 10, 1 << 20),
}


def convolution(channels, size, window=3):
    main = program(f"main(x: f32[n, {channels}, {size}, {size}]):\n pass").main
    weights = main.add_literal(np.ones((channels, channels, window, window), np.float32))
    main.add_instruction(fusile.make_op("convolution", pads=[1] * 4), main.parameters["x"], weights)
    return main


@pytest.mark.parametrize(
    ("channels", "size", "winograd"), [(64, 56, (4, 4)), (512, 7, (2, 2)), (3, 100, ()), (512, 2, ())]
)
def test_the_cost_model_weighs_arithmetic_transforms_and_weights(channels, size, winograd):
    assert plans_for(convolution(channels, size).results[0], WIDTHS["8 lanes"], 2)[0].winograd == winograd


@pytest.mark.parametrize(("filters", "columns"), [(8, 16), (32, 32), (48, 48), (256, 64)])
def test_the_tile_fits_the_columns(filters, columns):
    [plan, *_] = plans_for(convolution(filters, 40, window=1).results[0], WIDTHS["16 lanes"], 1)
    assert plan.microkernel.columns == columns


def test_blocks_follow_the_caches():
    small = replace(WIDTHS["8 lanes"], first_cache=32 << 10, second_cache=256 << 10)
    caches = small, replace(small, first_cache=64 << 10), replace(small, second_cache=1 << 20)
    base, deeper, taller = (plans_for(convolution(512, 40, window=1).results[0], isa, 1)[0] for isa in caches)
    assert deeper.depth == 2 * base.depth and taller.rows > 3 * base.rows


def test_tuning_times_each_product_once_and_remembers(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    weights = {"w": np.ones((24, 24, 3, 3), np.float32)}
    model = parse_model(
        "g (float[n, 24, 9, 9] x) => (float[] y) { c = Conv(x, w)\n y = MatMul(c, c) }", weights=weights
    )
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 24, 9, 9), np.float32)}
    timed, measure, terms = [], Tuner._time, 7 * 24 * 3 * 3  # seven products of two sums
    monkeypatch.setattr(Tuner, "_time", lambda *arguments: timed.append(measure(*arguments)) or timed[-1])
    for damaged in (False, False, True):
        for note in tmp_path.glob("tuning/*") if damaged else ():
            note.write_text("nonsense")
        assert_same(fusile.compile(model, tune=True).run(feeds), run_onnxruntime(model, feeds), floor=terms)
        assert len(timed) == (4 if damaged else 2) and min(map(len, timed)) > 2


def test_tuning_takes_the_fastest_plan(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Tuner, "_time", lambda self, trial, plans: [1 + len(plan.winograd) for plan in plans])
    for tune in (False, True):
        main = convolution(64, 28)
        fusile.passes.run_passes(main, cpu.Target(Options(tune=tune)).passes())
        assert ("winograd" in str(main)) != tune


OTHER_FAMILIES = """g (float[n, 40] x, int64[n, 2] at, float[300, 40] many)
    => (float[] a, float[] b, float[] c, float[] d, float[] e, int64[] f)
    <int64 one = {1}, int64[1] three = {3}, int64 zero = {0}, int64[3] corners = {1, -1, 4}, int64[1] last = {2}> {
    a = CumSum(x, one)
    b, ranks = TopK(x, three)
    picked = GatherElements<axis = 1>(x, at)
    c = ScatterElements<axis = 1>(x, at, picked)
    turned = Transpose(x)
    d = MatMul(many, turned)
    boxes = Reshape(x, corners)
    scores = ReduceMax(boxes, last)
    by_class = Transpose<perm = [0, 2, 1]>(scores)
    f = NonMaxSuppression(boxes, by_class, three)
    count = Size(x)
    e = Range(zero, count, one)
}"""


QUANTIZED_FAMILIES = """g (uint8[n, 64, 20, 20] x, float[m, 20] real) => (a, b, c, d, e) <float s = {0.5}> {
    a = MatMulInteger(x, matrix)
    b = ConvInteger(x, dense)
    e = ConvInteger<strides = [2, 2]>(x, dense)
    c = ConvInteger<group = 64>(x, depthwise)
    weights = DequantizeLinear(matrix, s)
    d = MatMul(real, weights)
}"""
RARE_FAMILIES = """g (float[n, 8, h, w] x, float[n, 5, 5, 2] grid, float[r, 4] boxes, int64[r] image, float[t, 1, 8] s)
    => (a, b, c, d) {
    a = GridSample(x, grid)
    b = RoiAlign(x, boxes, image)
    c = Unique<axis = 0>(boxes)
    d = RNN<hidden_size = 8>(s, cell, cell)
}"""
CLASSICAL_FAMILIES = """<ir_version: 10, opset_import: ["ai.onnx.ml": 3]> g (float[n, 4] x, int64[n] kind) => (a, b) {
    a = ai.onnx.ml.OneHotEncoder<cats_int64s = [3, 5], zeros = 0>(kind)
    b = ai.onnx.ml.TreeEnsembleRegressor<
        n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [2, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
        nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
        target_weights = [1.0, 2.0]>(x)
}"""
QUANTIZED_WEIGHTS = {"matrix": (20, 20), "dense": (64, 64, 3, 3), "depthwise": (64, 1, 3, 3)}


@pytest.mark.parametrize("name", OTHER_PROCESSORS)
def test_every_kernel_family_compiles_for_other_processors(name, rng):
    isa, codes = OTHER_PROCESSORS[name], {}
    weights = {name: np.ones(dims, np.int8) for name, dims in QUANTIZED_WEIGHTS.items()}
    others = [
        parse_model(OTHER_FAMILIES),
        parse_model(QUANTIZED_FAMILIES, weights=weights),
        parse_model(RARE_FAMILIES, weights={"cell": np.ones((1, 8, 8), np.float32)}),
        onnx.parser.parse_model(CLASSICAL_FAMILIES),
        mixture("MoE", call(rng, 3), layers(rng, gated=False), k=2),
    ]
    modules = [fusile.parse_onnx(model).main for model in (*(make().model for make in NETWORKS.values()), *others)]
    modules += [
        convolution(64, 28),
        fusile.parse_onnx(block(rng, "1, 5, 200, 200", 24)).main,
        program(ATTENTION.format(repeat=3, shared=2)).main,
        program("main(t: f32[v, 16], i: i64[n]):\n return reduce_sum(gather(t, i), axes=[0])").main,
        block_product(rng, ml_dtypes.uint4, 64, 32, 32, 20, True).main,
        program("main(q: f32[n, 3, 3]):\n return couple(q)").main,
        program("main(x: f32[n, 9]):\n return cumulative_product(x, axis=0), cumulative_log_sum_exp(x, axis=1)").main,
        program("main(c: f32[m], x: f32[n]):\n return append(neg(c), x, axis=0, start=1)").main,
    ]
    for module in modules:
        fusile.passes.run_passes(module, cpu.Target(Options(), isa).passes())
        for at in module:
            if at.op.writes_into is not None:
                op = unwrapped(at.op)
                code = write_kernel(op, at.shape, tuple(x.shape for x in operands_of(at)), isa).code
                codes = {type(op): code, type((getattr(op, "anchor", None) or at).op): code} | codes
    unused = [kind for kind in _WRITERS if not any(issubclass(family, kind) for family in codes)]
    assert set(unused) == {
        CrossedMatMul,
        CrossedConvolution,
        CrossedDequantizingMatMul,
        *([] if isa.is_x86 else [IntegerWinograd]),
    }
    assert all(object_code(code, isa).startswith(b"\x7fELF") for code in with_callees(codes.values()))


@pytest.mark.parametrize(("rows", "panels"), [(1, 6), ("n", 1)])
def test_a_product_that_one_thread_takes_is_not_cut_up(rows, panels):
    main = program(f"main(x: f32[{rows}, 96]):\n pass").main
    weights = main.add_literal(np.ones((96, 96), np.float32))
    at = main.add_instruction(fusile.make_op("matmul"), main.parameters["x"], weights)
    assert plans_for(at, WIDTHS["8 lanes"], 8)[0].panels == panels

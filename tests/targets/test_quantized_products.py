"""Quantized products on the CPU: what is folded, and that integer sums are exact with every instruction set."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile.ops.fused import Fused
from fusile.ops.memory import unwrapped
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.microkernels.catalogue import block_microkernel
from fusile.targets.cpu.microkernels.microkernel import WORD
from fusile.targets.cpu.ops.integer_panels import NO_PLACE, IntegerPanels
from tests.oracle import assert_same, node_model, parse_model
from tests.programs import WIDTHS, compile_for


def without_vnni(isa):
    return replace(isa, features=",".join(x for x in isa.features.split(",") if "vnni" not in x and "amx" not in x))


MACHINES = {
    **WIDTHS,
    "no VNNI": without_vnni(host_isa()),
    "no dot product": replace(host_isa(), features=""),
    "small cache": replace(host_isa(), first_cache=512),
}


def integers(rng, dtype, *dims):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, dims).astype(dtype)


def extremes(rng, dtype, *dims):
    """Whole slices at either end of the range, among slices of anything."""
    limits, kind = np.iinfo(dtype), np.arange(dims[0]).reshape(-1, *[1] * (len(dims) - 1)) % 3
    return np.choose(kind, [limits.max, limits.min, integers(rng, dtype, *dims)]).astype(dtype)


def bell_shaped(rng, spread, *dims):
    return (rng.standard_normal(dims) * spread).clip(-127, 127).astype(np.int8)


def scales(rng, *dims):
    """Powers of two, so that float sums are exact too, and no rounding is left to chance."""
    return np.asarray(2.0 ** rng.integers(-7, -4, dims), np.float32)


def lowered(model, isa=None):
    program = fusile.parse_onnx(model)
    fusile.passes.run_passes(program.main, cpu.Target(Options(), isa).passes())
    return program


def kernels(program):
    """Each instruction, with the names of the operators that are fused in it."""
    ops = ((unwrapped(at.op), at) for at in program.main)
    return [([x.op.name for x in op.body] if isinstance(op, Fused) else [op.name], at) for op, at in ops]


def check(model, folded, *calls, isa=None, tolerance=0, floor=None):
    engine, oracle = compile_for(model, isa), fusile.compile(model, "ref")
    for feeds in calls:
        assert_same(engine.run(feeds), oracle.run(feeds), tolerance, floor)
    assert engine.host_steps == []
    program = lowered(model, isa)
    assert folded in {name for names, _ in kernels(program) for name in names}
    assert_same(program.evaluate(calls[0]), oracle.run(calls[0]), tolerance, floor)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("kind", ["extreme", "unsigned", "7 bits", "8 bits"])
def test_integer_matmul_is_exact(machine, kind):
    rng, signed = np.random.default_rng(0), np.int8 if kind == "8 bits" else np.uint8
    weights = {
        "extreme": lambda: (extremes(rng, np.int8, 37, 131).T, np.int8(0)),
        "unsigned": lambda: (extremes(rng, np.uint8, 37, 131).T, extremes(rng, np.uint8, 38)[1:]),
        "7 bits": lambda: (bell_shaped(rng, 20, 131, 37), np.int8(0)),
        "8 bits": lambda: (bell_shaped(rng, 40, 131, 37), np.int8(0)),
    }
    b, b_zero = weights[kind]()
    calls = [{"a": extremes(rng, signed, rows, 131), "a_zero": integers(rng, signed)} for rows in (14, 1, 4)]
    model = node_model("MatMulInteger", calls[0], {"b": b, "b_zero": b_zero}, inputs=["a", "b", "a_zero", "b_zero"])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 131
    check(model, "packed_integer_matmul", *calls, isa=MACHINES[machine])


@pytest.mark.parametrize("seed", range(16))
def test_integer_convolution_is_exact(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = rng.choice([1, 2, 2, 3]), (np.uint8, np.int8)[rng.integers(2)]
    groups, channels, filters = [(1, 3, 20), (1, 12, 17), (2, 6, 5), (11, 1, 1), (1, 16, 8), (3, 4, 2)][seed % 6]
    window = rng.integers(1, 4, rank).tolist()
    dims = groups * filters, channels, *window
    weights = extremes(rng, np.int8, *dims) if seed % 4 == 0 else bell_shaped(rng, 22, *dims)
    x = extremes(rng, dtype, 3, groups * channels, *rng.integers(5, 9, rank))
    geometry = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    model = node_model(
        "ConvInteger",
        {"x": x},
        {"w": weights, "zero": integers(rng, dtype)},
        symbolic=False,
        group=groups,
        pads=rng.integers(0, 3, 2 * rank).tolist(),
        **geometry,
    )
    folded = "integer_convolution" if channels == 1 else "packed_integer_convolution"
    check(model, folded, {"x": x}, isa=list(MACHINES.values())[seed % len(MACHINES)])


@pytest.mark.skipif(not host_isa().has("ssse3"), reason="only x86 takes Winograd for integers")
@pytest.mark.parametrize(
    ("machine", "channels", "folded"),
    [
        ("8 lanes", 96, "integer_winograd"),
        ("16 lanes", 64, "integer_winograd"),
        ("8 lanes", 128, "packed_integer_convolution"),
    ],
)
def test_winograd_is_exact_up_to_the_end_of_its_range(machine, channels, folded):
    """The greatest sums of 96 channels fit its 26 bits, and those of 128 do not."""
    rng = np.random.default_rng(8)
    feeds = {"x": extremes(rng, np.uint8, 3, channels, 15, 18), "zero": np.array(77, np.uint8)}
    weights = {"w": extremes(rng, np.int8, 70, channels, 3, 3)}
    model = node_model("ConvInteger", feeds, weights, inputs=["x", "w", "zero"], symbolic=False, pads=[1, 0, 2, 1])
    check(model, folded, feeds, isa=without_vnni(MACHINES[machine]))


@pytest.mark.parametrize("saturates", [False, True])
@pytest.mark.parametrize("spread", [5, 20, 60, 1000])
def test_panels_keep_the_weights_and_no_chain_can_overflow(saturates, spread):
    weights = (np.random.default_rng(spread).standard_normal((2, 30 * WORD, 32)) * spread).clip(-255, 255).astype("i2")
    panels = IntegerPanels.of(weights, 30, 16, saturates)
    np.testing.assert_array_equal(panels.weights().swapaxes(1, 2).reshape(weights.shape), weights)
    if saturates:
        assert panels.chain == 2 or spread > 20
        for lines, chain in ((panels.lines[:, :, :30], panels.chain), (panels.lines[:, :, 30:], 1)):
            meeting = np.ascontiguousarray(lines).view(np.int8).reshape(-1, chain, 32, 2).astype(int)
            assert 255 * meeting.clip(min=0).sum((1, 3)).max() < 2**15
            assert 255 * meeting.clip(max=0).sum((1, 3)).min() >= -(2**15)
    else:
        assert (panels.places == NO_PLACE).all() == np.array_equal(weights.astype(np.int8), weights)


def residual_block(dtype):
    """Three convolutions, a shortcut and a pool, with a Q/DQ pair after each, as static quantizers write them."""
    rng = np.random.default_rng(1)
    weights, lines = {"s": np.float32(1 / 16), "z": dtype(9)}, []

    def rounded(name, expression):
        lines.append(f"{name}f = {expression} {name}q = QuantizeLinear({name}f, s, z)")
        lines.append(f"{name} = DequantizeLinear({name}q, s, z)")

    def convolve(name, x, *dims, attributes=""):
        weights.update({f"{name}_w": bell_shaped(rng, 9, *dims), f"{name}_s": scales(rng, dims[0])})
        weights[f"{name}_b"] = scales(rng, dims[0])
        lines.append(f"{name}_d = DequantizeLinear<axis=0>({name}_w, {name}_s)")
        rounded(name, f"Conv{attributes}({x}, {name}_d, {name}_b)")

    rounded("a", "Identity(x)")
    rounded("p", "MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)")
    convolve("b", "p", 32, 1, 3, 3, attributes="<group=32, pads=[1, 1, 1, 1]>")
    convolve("short", "p", 20, 32, 1, 1)
    convolve("c", "b", 20, 32, 3, 3, attributes="<pads=[1, 1, 1, 1]>")
    rounded("d", "Add(c, short)")
    convolve("e", "d", 20, 20, 1, 1)
    lines.append("sum = Add(e, d) y = Relu(sum)")
    return parse_model(f"g (float[n, 32, h, 7] x) => (y) {{ {' '.join(lines)} }}", weights=weights)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_residual_block_stores_only_bytes(dtype):
    model, rng = residual_block(dtype), np.random.default_rng(2)
    calls = [{"x": 3 * rng.standard_normal((n, 32, h, 7), np.float32)} for n, h in ((1, 5), (2, 9))]
    check(model, "integer_convolution", *calls)
    computing = [(names, at) for names, at in kernels(lowered(model)) if len(names) > 1 or names == ["max_pool"]]
    assert [at.dtype.itemsize for _, at in computing[:-1]] == [1] * 5
    assert sum("packed_integer_convolution" in names for names, _ in computing) == 3


def test_arm_centres_the_activations():
    """Its kernels cannot run here, but the lowered program can be evaluated."""
    model, feeds = residual_block(np.uint8), {"x": 3 * np.random.default_rng(3).standard_normal((1, 32, 4, 7), "f")}
    program = lowered(model, Isa("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod", 16, 32))
    assert "centre=128" in str(program)
    assert_same(program.evaluate(feeds), fusile.compile(model, "ref").run(feeds), 0)


def test_dynamic_quantization():
    rng = np.random.default_rng(4)
    model = parse_model(
        """g (float[2, n, 48] x) => (y) {
            q, s, z = DynamicQuantizeLinear(x)
            sums = MatMulInteger(q, w, z)
            floats = Cast<to=1>(sums)
            y = Mul(floats, s)
        }""",
        weights={"w": integers(rng, np.int8, 48, 21)},
    )
    check(model, "packed_integer_matmul", {"x": rng.standard_normal((2, 7, 48), np.float32)})


def test_a_scale_and_a_zero_point_for_each_row():
    rng = np.random.default_rng(5)
    model = parse_model(
        """g (int8[5, 12] q, float[5] s, int8[5] z) => (y) {
            a = DequantizeLinear<axis=0>(q, s, z)
            b = DequantizeLinear<axis=0>(w, ws)
            y = Gemm<transB=1>(a, b)
        }""",
        weights={"w": integers(rng, np.int8, 29, 12), "ws": scales(rng, 29)},
    )
    feeds = {"q": integers(rng, np.int8, 5, 12), "s": scales(rng, 5), "z": integers(rng, np.int8, 5)}
    check(model, "packed_integer_matmul", feeds)


@pytest.mark.parametrize(
    ("axes", "depth", "folded"),
    [
        ((1, 1), 100, "packed_dequantizing_matmul"),
        ((0, 0), 100, "packed_matmul"),
        ((0, 1), 70_000, "packed_dequantizing_matmul"),
    ],
    ids=["activations scaled along the depth", "weights scaled along the depth", "sums beyond int32"],
)
def test_what_integer_sums_cannot_express_is_summed_in_floats(axes, depth, folded):
    rng = np.random.default_rng(6)
    a, b = np.full((2, depth), 255, np.uint8), np.full((depth, 3), 127, np.int8)
    model = parse_model(
        f"""g (uint8[2, {depth}] q) => (y) {{
            a = DequantizeLinear<axis={axes[0]}>(q, s)
            b = DequantizeLinear<axis={axes[1]}>(w, ws)
            y = MatMul(a, b)
        }}""",
        weights={"w": b, "s": scales(rng, a.shape[axes[0]]), "ws": scales(rng, b.shape[axes[1]])},
    )
    check(model, folded, {"q": a}, tolerance=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_weights_stay_narrow(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4)[seed % 4]
    depth, group = [(96, 32), (70, 16), (88, 16), (64, 64), (50, 9)][seed % 5]
    groups, columns = -(-depth // group), int(rng.integers(1, 130))
    weights = {"w": integers(rng, dtype, depth, columns), "s": rng.uniform(0.5, 2, (groups, columns)).astype("f")}
    if seed % 3:
        weights["z"] = integers(rng, dtype, groups, columns)
    model = parse_model(
        f"""g (float[1, n, {depth}] x) => (y) {{
            b = DequantizeLinear<axis=0, block_size={group}>({", ".join(weights)})
            product = MatMul(x, b)
            y = Relu(product)
        }}""",
        weights=weights,
    )
    calls = [{"x": rng.standard_normal((1, rows, depth), np.float32)} for rows in (1, 2, 13)]
    isa = replace(list(MACHINES.values())[(seed + seed // 5 + 2) % 5], tuned_for="generic")  # which crosses nothing
    check(
        model,
        "packed_dequantizing_matmul",
        *calls,
        isa=isa,
        tolerance=1e-5,
        floor=float(ml_dtypes.iinfo(dtype).max),  # a single term's size
    )
    [product] = [at for names, at in kernels(lowered(model, isa)) if "packed_dequantizing_matmul" in names]
    per_byte = 2 if seed % 4 >= 2 and depth % 8 == group % 8 == 0 else 1
    assert product.inputs[1].dtype.itemsize * product.inputs[1].dims[1] == depth // per_byte


def block_product(rng, dtype, depth, group, block, columns, zeros):
    """Two products that share their rounded activations."""
    program, groups = fusile.Program(), -(-depth // group)
    add, literal = program.main.add_instruction, program.main.add_literal
    x = program.main.add_parameter("x", fusile.Shape("float32", [2, fusile.Dim("n"), depth]))
    rounded, results = add(fusile.make_op("round_in_blocks", block=block), x), []
    for width in (columns, 5):
        levels = (
            bell_shaped(rng, 60, depth, width).clip(-64, 64)
            if dtype == "7 bits"
            else integers(rng, dtype, depth, width)
        )
        parts = [scales(rng, groups, width), *[integers(rng, levels.dtype, groups, width)] * zeros]
        operands = [levels, *(part.repeat(group, 0)[:depth] for part in parts)]
        weights = add(fusile.make_op("dequantizelinear"), *map(literal, operands))
        results.append(add(fusile.make_op("matmul"), rounded, weights))
    program.main.add_return(results)
    return program


@pytest.mark.parametrize("seed", range(15))
def test_blocks_of_activations_are_summed_in_integers(seed):
    rng, machine = np.random.default_rng(seed), list(MACHINES.values())[(seed + seed // 5) % len(MACHINES)]
    dtype = (ml_dtypes.uint4, ml_dtypes.int4, np.int8, np.uint8, "7 bits")[seed % 5]
    depth, group, block = [(96, 32, 32), (70, 16, 8), (200, 128, 128), (37, 37, 32), (64, 32, 16), (256, 256, 64)][
        seed % 6
    ]
    program = block_product(rng, dtype, depth, group, block, int(rng.integers(1, 130)), seed % 4 < 2 and seed % 5 < 4)
    engine, packed = compile_for(program, machine), fusile.Program(program.main.copy())
    fusile.passes.run_passes(packed.main, cpu.Target(Options(), machine).passes())
    for rows in (0, 1, 7):
        x = rng.standard_normal((2, rows, depth), np.float32)
        x[0, :1] = 3  # the greatest level throughout, which would saturate first
        for results in (engine.run({"x": x}), packed.evaluate({"x": x})):
            assert_same(results, program.evaluate({"x": x}), 1e-5, 30.0)
    micro = block_microkernel(machine)
    in_integers = micro is not None and (not micro.saturates or seed % 5 not in (2, 3))
    assert ("packed_block_matmul" in str(packed), engine.host_steps) == (in_integers, [])


def test_a_block_that_is_not_finite_spoils_only_its_row(target):
    program = block_product(rng := np.random.default_rng(0), ml_dtypes.uint4, 64, 32, 32, 20, True)
    x = rng.standard_normal((2, 3, 64), np.float32)
    x[0, 0, 40], x[0, 1, 3], x[1, 0] = np.nan, np.inf, 0
    y = fusile.compile(program, target).run({"x": x})[0].reshape(6, 20)
    assert not np.isfinite(y[:2]).any() and np.isfinite(y[2:]).all() and not y[3].any()


@pytest.mark.parametrize("dims", [(), (30,), (30, 2)], ids=["per tensor", "per row", "blocked"])
def test_only_the_gathered_rows_are_dequantized(dims):
    rng = np.random.default_rng(7)
    attributes = "axis=1, block_size=16" if len(dims) == 2 else "axis=0"
    model = parse_model(
        f"g (int64[n, 2] ids) => (y) {{ table = DequantizeLinear<{attributes}>(w, s, z) y = Gather(table, ids) }}",
        weights={
            "w": integers(rng, ml_dtypes.int4, 30, 32),
            "s": scales(rng, *dims),
            "z": integers(rng, ml_dtypes.int4, *dims),
        },
    )
    check(model, "gather" if dims else "lookup", {"ids": rng.integers(-30, 30, (3, 2))})
    assert all(
        at.dtype.itemsize == 1
        for names, at in kernels(lowered(model))
        if names == ["literal"] and at.shape.elements >= 960
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_round_half_to_even_and_saturate(dtype):
    x = np.float32([-np.inf, -3e38, -1e10, *np.arange(-300, 300, 0.25), 1e10, 3e38, np.inf])
    model = node_model("QuantizeLinear", {"x": x}, {"scale": np.float32(0.5), "zero": dtype(7)})
    check(model, "round_to_byte", {"x": x})


def test_lower_precision_keeps_quantized_weights():
    rng = np.random.default_rng(9)
    model = parse_model(
        "g (float[3, 32] x) => (y) { b = DequantizeLinear(w, s) y = MatMul(x, b) }",
        weights={"w": integers(rng, np.int8, 32, 20), "s": scales(rng, 20)},
    )
    feeds = {"x": rng.standard_normal((3, 32), np.float32)}
    assert_same(fusile.compile(model, precision="bf16").run(feeds), fusile.compile(model, "ref").run(feeds))


def test_a_depth_that_only_the_call_can_confirm():
    rng = np.random.default_rng(10)
    model = parse_model(
        "g (uint8[3, a] x, uint8[3, b] z) => (y) { both = Concat<axis=1>(x, z) y = MatMulInteger(both, w) }",
        weights={"w": integers(rng, np.int8, 30, 20)},
    )
    feeds = {"x": integers(rng, np.uint8, 3, 9), "z": integers(rng, np.uint8, 3, 21)}
    assert_same(compile_for(model).run(feeds), fusile.compile(model, "ref").run(feeds))

"""Quantized products: what is folded, and that integer sums are exact."""

import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile.ops.fused import Fused
from fusile.ops.memory import unwrapped
from tests.oracle import assert_same, node_model, parse_model
from tests.programs import compile_for_gpu, program
from tests.targets.test_quantized_products import bell_shaped, extremes, integers, residual_block, scales

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def check(model, folded, *calls, tolerance=0, floor=None, **options):
    """Gives the instructions that have the `folded` operator."""
    engine, oracle = compile_for_gpu(model, **options), fusile.compile(model, "ref")
    for feeds in calls:
        assert_same(engine.run(feeds), oracle.run(feeds), tolerance, floor)
    assert engine.host_steps == []
    module = engine._variants.recent[0].executable.module
    assert_same(fusile.Program(module).evaluate(calls[0]), oracle.run(calls[0]), tolerance, floor)
    ops = ((at, unwrapped(at.op)) for at in module)
    found = [at for at, op in ops if folded == (op.anchor.op if isinstance(op, Fused) and op.anchor else op).name]
    assert found
    return found


def quantized_product(activations, weights, rows, depth, columns):
    """As static quantizers write a linear layer, with a scale for each column."""
    rng = np.random.default_rng(0)
    constants = {
        "w": (20 * rng.standard_normal((columns, depth))).astype(weights),
        "ws": scales(rng, columns),
        "s": np.float32(1 / 8),
        "z": np.array(101 if activations is np.uint8 else 0, activations),
    }
    text = f"""g (float[{rows}, {depth}] x) => (y) {{
        q = QuantizeLinear(x, s, z)
        a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis=0>(w, ws)
        sums = Gemm<transB=1>(a, b)
        y = QuantizeLinear(sums, s, z)
    }}"""
    return parse_model(text, weights=constants)


def narrow_weights(dtype, rows, depth, columns, group, zeros=True, floats="float"):
    rng, groups = np.random.default_rng(depth), -(-depth // group)
    weights = {
        "w": integers(rng, dtype, depth, columns),
        "s": rng.uniform(0.01, 0.02, (groups, columns)).astype({"float": "f4", "float16": "f2"}[floats]),
        **({"z": integers(rng, dtype, groups, columns)} if zeros else {}),
    }
    text = f"""g ({floats}[1, {rows}, {depth}] x) => (y) {{
        b = DequantizeLinear<axis=0, block_size={group}>({", ".join(weights)})
        product = MatMul(x, b)
        y = Relu(product)
    }}"""
    return parse_model(text, weights=weights)


@pytest.mark.parametrize(("signed", "depth"), [(True, 131), (True, 5), (False, 131)])
def test_integer_matmul_is_exact(signed, depth, rng):
    """Unsigned weights less their zero points need nine bits, and so two products."""
    b = extremes(rng, np.int8 if signed else np.uint8, 37, depth).T
    b_zero = np.int8(0) if signed else extremes(rng, np.uint8, 38)[1:]
    calls = [{"a": extremes(rng, b.dtype, rows, depth), "a_zero": integers(rng, b.dtype)} for rows in (14, 1)]
    model = node_model("MatMulInteger", calls[0], {"b": b, "b_zero": b_zero}, inputs=["a", "b", "a_zero", "b_zero"])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = depth
    assert len(check(model, "centred_matmul", *calls)) == (1 if signed else 2)


@pytest.mark.parametrize("seed", range(10))
def test_integer_convolution_is_exact(seed):
    rng = np.random.default_rng(seed)
    rank, dtype = rng.choice([1, 2, 2]), (np.uint8, np.int8)[rng.integers(2)]
    groups, channels, filters = [(1, 3, 20), (1, 64, 17), (2, 6, 5), (11, 1, 1), (1, 1, 8)][seed % 5]
    dims = groups * filters, channels, *rng.integers(1, 4, rank)
    constants = {
        "w": extremes(rng, np.int8, *dims) if seed % 2 else bell_shaped(rng, 22, *dims),
        "zero": integers(rng, dtype),
        "w_zero": np.int8(-77 * (seed % 3 == 0)),
    }
    feeds = {"x": extremes(rng, dtype, 3, groups * channels, *rng.integers(5, 8, rank))}
    geometry = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    pads = rng.integers(0, 3, 2 * rank).tolist()
    model = node_model("ConvInteger", feeds, constants, symbolic=False, group=groups, pads=pads, **geometry)
    check(model, "centred_convolution", feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_residual_block_stores_only_bytes(dtype, rng):
    products = check(residual_block(dtype), "centred_convolution", {"x": 3 * rng.standard_normal((2, 32, 3, 7), "f")})
    assert [at.dtype.itemsize for at in products] == [1, 1, 1, 4]


@pytest.mark.parametrize(
    ("activations", "weights", "folded"),
    [(np.uint8, np.int8, "centred_matmul"), (E4M3, E4M3, "float8_matmul"), (E5M2, E4M3, "float8_matmul")],
)
def test_a_linear_layer_reads_and_writes_bytes(activations, weights, folded, rng):
    feeds = {"x": rng.integers(-20, 20, (5, 70)).astype(np.float32) / 8}
    [product] = check(quantized_product(activations, weights, "n", 70, 19), folded, feeds, tolerance=1e-6)
    assert [x.dtype.itemsize for x in (product, *product.inputs[:2])] == [1, 1, 1]


def test_floats_that_are_scaled_along_the_depth_are_widened(rng):
    model = quantized_product(E4M3, E4M3, 3, 20, 20)
    model.graph.node[2].attribute[0].i = 1
    check(model, "matmul", {"x": rng.integers(-20, 20, (3, 20)).astype(np.float32) / 8})


@pytest.mark.parametrize("name", ["f8_e4m3fn", "f8_e5m2"])
def test_every_float_of_8_bits_and_every_tie_between_two(name):
    source = program(
        f"main(x: f32[n], codes: {name}[256]):\n return convert(x, dtype=dtype.{name}), convert(codes, dtype=dtype.f32)"
    )
    codes = np.arange(256, dtype=np.uint8).view(source.main.parameters["codes"].dtype)
    with np.errstate(invalid="ignore"):
        values = np.sort(codes.astype(np.float32))
        ties = np.append(values[1:] / 2 + values[:-1] / 2, np.float32([464, 61440, 1e-30, 3e38, -np.inf]))
        x = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
    engine = compile_for_gpu(source)
    with np.errstate(invalid="ignore"):  # some codes are signalling NaNs
        assert_same(engine.run({"x": x, "codes": codes}), source.evaluate({"x": x, "codes": codes}), 0)
    assert engine.host_steps == []


@pytest.mark.parametrize("seed", range(12))
def test_weights_stay_narrow(seed):
    rng = np.random.default_rng(seed)
    dtype = (ml_dtypes.int4, ml_dtypes.uint4, np.int8, ml_dtypes.int4, np.uint8)[seed % 5]
    depth, group = [(128, 32), (70, 16), (96, 32), (64, 64), (51, 9), (10, 8)][seed % 6]
    floats, precision, tolerance = [("float", None, 1e-5), ("float", "fp16", 5e-3), ("float16", None, 5e-3)][seed // 4]
    model = narrow_weights(dtype, "n", depth, int(rng.integers(27, 70)), group, seed % 3 > 0, floats)
    calls = [
        {"x": rng.standard_normal((1, rows, depth)).astype("f4" if floats == "float" else "f2")} for rows in (1, 19)
    ]
    per_byte = 2 if ml_dtypes.iinfo(dtype).bits == 4 and depth % 2 == 0 else 1
    folded, floor = "nibble_matmul" if per_byte == 2 else "dequantizing_matmul", ml_dtypes.iinfo(dtype).max / 8
    [product] = check(model, folded, *calls, tolerance=tolerance, floor=floor, precision=precision)
    a, levels = product.inputs[:2]
    assert (a.dtype.itemsize, levels.dtype.itemsize, levels.dims[0]) == (4 if seed < 4 else 2, 1, depth // per_byte)


@pytest.mark.parametrize("weights", [np.int8, E4M3, ml_dtypes.int4])
def test_a_saved_engine_keeps_its_narrow_products(weights, rng, tmp_path, compilations):
    narrow = weights is ml_dtypes.int4
    model = narrow_weights(weights, 3, 64, 9, 32) if narrow else quantized_product(weights, weights, 3, 64, 9)
    engine, feeds = fusile.compile(model, "gpu"), {"x": rng.standard_normal((1, 3, 64)[not narrow :], np.float32)}
    engine.save(tmp_path / "product.fusile")
    assert_same(fusile.load(tmp_path / "product.fusile").run(feeds), engine.run(feeds), 0)
    assert len(compilations) == 1

"""Winograd's inner product. Any host can execute it, though only some gain by it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile.ir.builtins import Literal
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.passes import fuse_depthwise
from fusile.targets.cpu.planning import plans
from tests.oracle import assert_same, node_model, parse_model, run_onnxruntime
from tests.programs import WIDTHS, compile_for
from tests.targets.test_bands import block

WIDE = WIDTHS["16 lanes"]
EPSILON = np.finfo(np.float32).eps


@pytest.fixture(autouse=True)
def _own_adders(monkeypatch):
    monkeypatch.setattr(Isa, "has_own_adders", True)


@pytest.fixture
def always(monkeypatch):
    """However small the product."""
    monkeypatch.setattr(plans, "crossed_cost", lambda *arguments: 0)


def lowered(model, isa=WIDE, **options):
    source = fusile.parse_onnx(model)
    fusile.passes.run_passes(source.main, cpu.Target(Options(2, **options), isa).passes())
    return source


def product(w, rows="n"):
    return parse_model(f"g (float[{rows}, {len(w)}] x) => (y) {{ y = MatMul(x, w) }}", weights={"w": w})


def crossed(w):
    model = product(w.astype(np.float32))
    assert "crossed_matmul" in str(lowered(model))
    engine = compile_for(model, WIDE)
    return lambda x: engine.run({"x": x.astype(np.float32)})[0]


@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_size(seed, always, monkeypatch):
    rng, depth = np.random.default_rng(seed), [2, 47, 48, 49, 50, 96, 385, 800, 1000, 16, 131, 769][seed]
    monkeypatch.setattr(plans, "_CROSSED_ROWS", (int(rng.choice([8, 32, 144])),))
    columns, stored = int(rng.choice([5, 32, 33, 150, 300])), ["float32", "float16", "bfloat16"][seed // 4]
    w = (rng.uniform(0.5, 2, (depth, columns)) * rng.choice([-1, 1], (depth, columns))).astype(stored).astype("f")
    ending = "Add(p, skip)" if seed % 2 else "Tanh(p)"
    text = f"g (float[b, n, {depth}] x, float[b, n, {columns}] skip) => (y) {{ p = MatMul(x, w) y = {ending} }}"
    model, isa = parse_model(text, weights={"w": w}), [*WIDTHS.values()][seed % 3]
    engine, source = compile_for(model, isa, threads=1 + seed % 5 // 2), lowered(model, isa)
    assert "crossed_matmul" in str(source)
    for rows in [(1, 1), (2, 0), (1, 7), (3, 11), (2, 150), (1, 1)]:
        feeds = {
            name: rng.standard_normal((*rows, n), "f") / depth**0.5 for name, n in (("x", depth), ("skip", columns))
        }
        feeds["x"][:, rng.random(rows[1]) < 0.1, 1:] = 0
        expected = run_onnxruntime(model, feeds)
        assert_same(engine.run(feeds), expected, floor=1)
        assert_same(source.evaluate(feeds), expected, floor=1)


@pytest.mark.parametrize("seed", range(9))
def test_convolutions_of_any_window(seed, always):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, channels, filters = (int(rng.choice(each)) for each in ([1, 3], [11, 16, 35], [17, 40, 140]))
    window, strides, dilations = (rng.integers(1, 4, rank) for _ in range(3))
    x = rng.standard_normal((2, groups * channels, *(window - 1) * dilations + rng.integers(1, 14, rank)), np.float32)
    weights = {"w": rng.standard_normal((groups * filters, channels, *window), np.float32)}
    geometry = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": rng.integers(0, 3, 2 * rank)}
    model, isa = node_model("Conv", {"x": x}, weights, group=groups, **geometry), [*WIDTHS.values()][seed // 3]
    source, expected = lowered(model, isa), run_onnxruntime(model, {"x": x})
    assert "crossed_convolution" in str(source)
    for results in (compile_for(model, isa).run({"x": x}), source.evaluate({"x": x})):
        assert_same(results, expected, floor=weights["w"][0].size ** 0.5)


@pytest.mark.parametrize("seed", range(8))
def test_quantized_weights_stay_narrow(seed, always):
    """Each group has a size of its own, which its activations make up for. One group is all zeros."""
    rng, dtype = np.random.default_rng(seed), (ml_dtypes.int4, np.int8, ml_dtypes.uint4, np.uint8)[seed % 4]
    depth, group = [(96, 32), (800, 16), (70, 8), (415, 128), (1024, 1024)][seed % 5]
    groups, columns, limits = -(-depth // group), int(rng.integers(1, 200)), ml_dtypes.iinfo(dtype)
    sizes = 10.0 ** rng.uniform(-4, 4, (groups, 1))
    scales = (rng.uniform(1, 2, (groups, columns)) * sizes / limits.max).astype(np.float32)
    scales[1:2] = 0
    weights = {"q": rng.integers(limits.min, limits.max, (depth, columns), endpoint=True).astype(dtype), "s": scales}
    weights["z"] = np.full(scales.shape, (limits.min + limits.max + 1) // 2).astype(dtype)
    text = f"""g (float[n, {depth}] x) => (y) {{
        w = DequantizeLinear<axis=0, block_size={group}>(q, s, z) p = MatMul(x, w) y = Relu(p) }}"""
    model, isa = parse_model(text, weights=weights), [*WIDTHS.values()][seed % 3]
    engine, source = compile_for(model, isa), lowered(model, isa)
    assert "crossed_dequantizing_matmul" in str(source)
    for rows in (1, 5, 150):
        feeds = {"x": (rng.standard_normal((rows, depth)) / sizes.repeat(group)[:depth]).astype(np.float32)}
        expected = fusile.parse_onnx(model).evaluate(feeds)
        assert_same(engine.run(feeds), expected, floor=depth**0.5)
        assert_same(source.evaluate(feeds), expected, floor=depth**0.5)


def test_it_joins_a_band(always, monkeypatch, rng):
    monkeypatch.setattr(fuse_depthwise, "_LEAST_BYTES", 0)
    model, feeds = block(rng, "n, 5, 50, 50", 150), {"x": rng.standard_normal((2, 5, 50, 50), np.float32)}
    text = str(lowered(model))
    assert "banded_convolutions" in text and text.count("crossed_convolution") == 2
    assert_same(compile_for(model, WIDE).run(feeds), run_onnxruntime(model, feeds), floor=10)


SCAN = """g (float[{0}] h, float[t, {0}] x) => (y) {{
    y = Scan<num_scan_inputs=1, body = step (a, b) => (c) {{ p = MatMul(a, w) s = Add(p, b) c = Tanh(s) }}>(h, x) }}"""


def test_it_joins_a_fused_scan(always, rng):
    model = parse_model(SCAN.format("n, 40"), weights={"w": rng.standard_normal((40, 40), np.float32) / 9})
    text, engine = str(lowered(model)), compile_for(model, WIDE)
    assert "fused_scan" in text and "crossed_matmul" in text
    for batch in (1, 2, 21):
        x = rng.standard_normal((6, batch, 40), np.float32)
        feeds = {"h": x[0], "x": x}
        assert_same(engine.run(feeds), run_onnxruntime(model, feeds), floor=1)


ACTIVATIONS = {
    "normal": lambda rng, dims: rng.standard_normal(dims),
    "rectified": lambda rng, dims: rng.standard_normal(dims).clip(0),
    "equal": lambda rng, dims: np.ones(dims) * rng.standard_normal((dims[0], 1)),
    "heavy tails": lambda rng, dims: rng.standard_cauchy(dims),
    "sparse": lambda rng, dims: rng.standard_normal(dims) * (rng.random(dims) < 0.02),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_no_scale_of_a_row_a_line_or_a_column_harms_another(kind, rng):
    """Each result's error is held against its own row and its own column."""
    rows, lines, columns = (10.0 ** rng.uniform(-most, most, size) for most, size in ((24, 200), (3, 700), (3, 260)))
    a, b = ACTIVATIONS[kind](rng, (200, 700)), rng.standard_normal((700, 260)) + 0.3
    x, w = (a * rows[:, None] / lines).astype(np.float32), (b * lines[:, None] * columns).astype(np.float32)
    sizes = np.outer(np.linalg.norm(a, axis=1) * rows, np.linalg.norm(b, axis=0) * columns)
    assert (abs(crossed(w)(x) - x.astype(float) @ w) <= 8 * EPSILON * sizes).all()


@pytest.mark.parametrize("count", [1, 2, 9, 100])
@pytest.mark.parametrize("size", [3e3, 1e6, 1.7e9])
def test_a_result_does_not_suffer_from_large_features_that_it_ignores(count, size, rng):
    w, x = rng.standard_normal((256, 256)) / 16, rng.standard_normal((64, 256))
    w[:count, 128:], x[:, :count] = 0, size * rng.uniform(0.5, 1, count)
    assert_same(crossed(w)(x)[:, 128:], (x @ w)[:, 128:].astype(np.float32), 5e-5, 1)


def test_two_outliers_in_a_pair_do_not_stay_in_the_sums(rng):
    w, x = rng.standard_normal((4096, 256)).astype("f"), rng.standard_normal((64, 4096)).astype("f")
    x[:, :2] = 1000
    expected = x.astype(float) @ w
    assert np.linalg.norm(crossed(w)(x) - expected) < 8 * EPSILON * np.linalg.norm(expected)


def test_a_bag_of_a_few_rows_keeps_its_zeros(rng):
    w, x = rng.random((256, 256)) * (rng.random((256, 256)) < 0.75), rng.random((64, 256)) < 0.01
    np.testing.assert_array_equal(np.sign(crossed(w)(x)), np.sign(x @ w))


def test_a_row_is_the_same_beside_any_others(rng):
    multiply, x = crossed(rng.standard_normal((300, 200))), rng.standard_normal((70, 300))
    clean, spoiled = multiply(x), [3, 4, 20, 69]
    x[spoiled] *= [[np.nan], [1e30], [0], [np.inf]]
    np.testing.assert_array_equal(np.delete(multiply(x), spoiled, 0), np.delete(clean, spoiled, 0))


@pytest.mark.parametrize("depth", [200, 500])  # whose epilogue is inlined, and is not
def test_infinities_zeros_and_lone_elements_behave_as_written(depth, rng):
    w, x = rng.standard_normal((depth, 200), np.float32) / 50, rng.standard_normal((40, depth), np.float32)
    w[5], w[:, 7], x[17:24], x[30:, 5] = 0, 0, 0, 1e38
    x[17, 9], x[18, 9], x[19, 5], x[20, 3], x[21, 3], x[22, 0] = np.inf, np.nan, -np.inf, 0.3, 3e38, 1e-30
    x[16, 100] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = (x.astype(float) @ w).astype(np.float32)
    actual = crossed(w)(x)
    np.testing.assert_array_equal(actual[16:24], expected[16:24])
    np.testing.assert_array_equal(actual[:, 7], expected[:, 7])
    assert_same(actual[24:], expected[24:])


UNFIT = {
    "diagonal": lambda w: np.eye(256) * w,
    "banded": lambda w: np.triu(np.tril(w, 9), -9),
    "triangular": np.triu,
    "a column that passes one element on": lambda w: np.column_stack([w[:, 1:], np.eye(256)[3]]),
    "an infinity": lambda w: np.where(w == w.max(), np.inf, w),
    "a NaN": lambda w: np.where(w == w.max(), np.nan, w),
    "huge": lambda w: w * 1e25,
    "tiny": lambda w: w * 1e-35,
    "zeros": np.zeros_like,
    "whole numbers": np.sign,
}


@pytest.mark.parametrize("kind", UNFIT)
def test_weights_that_cannot_be_balanced_are_left_alone(kind, rng):
    w = rng.standard_normal((256, 256), np.float32)
    assert "crossed_matmul" in str(lowered(product(w)))
    assert "packed_matmul" in str(lowered(product(UNFIT[kind](w).astype(np.float32))))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 512, 1000), (500, 512, 16), (500, 8, 512)])
def test_a_product_is_crossed_only_where_that_pays(rows, depth, columns, rng):
    assert "crossed" not in str(lowered(product(rng.standard_normal((depth, columns), np.float32), rows)))


def test_only_processors_with_adders_of_their_own_cross(monkeypatch, rng):
    monkeypatch.undo()
    model = product(rng.standard_normal((256, 256), np.float32))
    texts = (str(lowered(model, replace(WIDE, tuned_for=name))) for name in ("znver5", "znver3", "sapphirerapids"))
    assert ["crossed" in text for text in texts] == [True, False, False]


def test_shared_weights_are_balanced_once(rng):
    text = "g (float[n, 256] x) => (y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
    source = lowered(parse_model(text, weights={"w": rng.standard_normal((256, 256), np.float32)}))
    assert "crossed_matmul" in str(source) and sum(isinstance(at.op, Literal) for at in source.main) == 3


def test_tuning_may_choose_either_way(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    w, x = rng.standard_normal((200, 256), np.float32), rng.standard_normal((50, 256), np.float32)
    model = parse_model("g (float[50, 256] x) => (y) { y = Gemm<transB=1>(x, w) }", weights={"w": w})
    assert_same(fusile.compile(model, tune=True).run({"x": x}), [x @ w.T], floor=16)


def test_tuning_times_a_plan_that_was_made_for_other_threads(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plans, "crossed_cost", lambda sizes, micro, halved, rows, copies: 0 if copies == 1 else np.inf)
    model = parse_model(SCAN.format("24, 128"), weights={"w": rng.standard_normal((128, 128), np.float32) / 16})
    x = rng.standard_normal((3, 24, 128), np.float32)
    feeds = {"h": x[0], "x": x}
    assert_same(fusile.compile(model, threads=2, tune=True).run(feeds), run_onnxruntime(model, feeds), floor=1)

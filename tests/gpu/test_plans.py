"""Any plan must give the right result, since timing decides which one runs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fusile.api import build_engine, open_source
from fusile.targets import Options
from fusile.targets.gpu import Target
from fusile.targets.gpu.codegen.arch import Arch
from fusile.targets.gpu.kernels import attention, products
from fusile.targets.gpu.kernels import writing as compiler
from fusile.targets.gpu.planning import plans as planning
from fusile.targets.gpu.runtime.device import Device
from tests.oracle import assert_same
from tests.programs import compile_for_gpu, program, random_feeds
from tests.targets.test_operators import ATTENTION, CHAINS, check

LARGE_GPU = Arch("cuda", 90, 32, processors=132, shared_bytes=65_536)
LAYERS = {
    "product": "main(a: {t}[2, m, k], b: {t}[k, 72], c: {t}[2, m, 72]):\n return relu(add(matmul(a, b), c))",
    "shared heads": "main(a: {t}[6, m, k], b: {t}[2, k, 40]):\n return matmul(a, b, repeat=3)",
    "convolution": """main(x: {t}[2, 64, 5, m], w: {t}[24, 64, 3, 3]):
        return neg(convolution(x, w, strides=[2, 1], pads=[1, 0, 1, 2]))""",
    "odd channels": """main(x: {t}[1, 46, 4, m], w: {t}[6, 23, 3, 3]):
        return convolution(x, w, groups=2, dilations=[2, 1], pads=[2, 1, 2, 1])""",
}


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("name", LAYERS)
def test_random_plans_of_products(name, dtype, split, monkeypatch):
    def one_plan(*problem):
        plans = planning.product_plans(*problem[:-1], LARGE_GPU)
        return [random.Random(name + dtype).choice([plan for plan in plans if (plan.splits > 1) == split])]

    monkeypatch.setattr(products, "product_plans", one_plan)
    check(compile_for_gpu, LAYERS[name].format(t=dtype), 3, m=[9, 13], k=[257, 300])


def test_a_small_grid_is_split_along_the_depth_and_a_large_one_is_not():
    half = np.dtype(np.float16)
    assert planning.product_plans(1, 49, 512, 4608, half, False, LARGE_GPU)[0].splits > 1
    assert {plan.splits for plan in planning.product_plans(1, 8192, 4096, 4608, half, False, LARGE_GPU)} == {1}


@pytest.mark.parametrize(("repeat", "precision"), [(1, None), (3, None), (2, "fp16"), (1, "bf16")])
def test_attention_is_one_kernel(repeat, precision, monkeypatch, kernels_of):
    monkeypatch.setattr(attention, "attention_plans", lambda *problem: [planning.Plan(32, 16, stages=2)])
    source = program(ATTENTION.format(repeat=repeat, shared=6 // repeat).replace(", d]", ", 24]"))
    engine = compile_for_gpu(source, precision=precision)
    for rows, keys in [(1, 1), (35, 40), (3, 0)]:
        feeds = random_feeds(source, m=rows, n=keys)
        feeds["mask"][0, 0, 0] = feeds["mask"][1, 0, :, :17] = -np.inf  # a whole row, and more than a block of each
        assert_same(engine.run(feeds), source.evaluate(feeds), {None: 1e-5, "fp16": 5e-3, "bf16": 4e-2}[precision])
    kernels = kernels_of(engine, random_feeds(source))
    assert "tiled_attention" in kernels and "matmul" not in kernels


@pytest.mark.parametrize(("dtype", "precision"), [("f32", "fp16"), ("f16", None), ("bf16", None)])
def test_attention_with_no_mask_is_one_kernel_in_16_bits(dtype, precision, kernels_of):
    source = program(f"main(q: {dtype}[2, 8, 8], v: {dtype}[2, 8, 5]):\n return matmul(softmax(matmul(q, q)), v)")
    engine, feeds = compile_for_gpu(source, precision=precision), random_feeds(source)
    assert_same(engine.run(feeds), source.evaluate(feeds), 4e-2 if dtype == "bf16" else 5e-3)
    assert [name for name in kernels_of(engine, feeds) if name != "convert"] == ["tiled_attention"]


SOFTMAXES = {
    "plain": "softmax(s)",
    "guarded": "div(powers, max(reduce_sum(powers, axes=[1]), literal(f32[()](1))))",
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_masked_rows_keep_their_meaning(name, kernels_of):
    source = program(f"""main(q: f32[5, 8], k: f32[8, 7], v: f32[7, 3], mask: f32[5, 7]):
        s = add(matmul(q, k), mask)
        powers = exp(sub(s, max(reduce_max(s, axes=[1]), literal(f32[()](-3.4028234663852886e38)))))
        return matmul({SOFTMAXES[name]}, v)""")
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    feeds["mask"][:4] += np.float32([[-np.inf], [np.inf], [np.nan], [-3.4e38]])
    assert_same(engine.run(feeds), source.evaluate(feeds))
    assert kernels_of(engine, feeds) == ["tiled_attention"]


@pytest.mark.parametrize(
    "ending",
    ["matmul(p, v), p", "matmul(softmax(s, axis=0), v)", "matmul(p, v), s", "matmul(p, s)", "matmul(exp(s), v)"],
)
def test_what_only_looks_like_attention_is_left_alone(ending, kernels_of):
    source = program(f"main(q: f32[8, 8], v: f32[8, 8]):\n s = matmul(q, q)\n p = softmax(s)\n return {ending}")
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    assert_same(engine.run(feeds), source.evaluate(feeds))
    assert "tiled_attention" not in kernels_of(engine, feeds)


@pytest.mark.parametrize(
    "text", [LAYERS["odd channels"].format(t="f32"), CHAINS["gather rows"], CHAINS["normalization"]]
)
def test_indices_of_64_bits(text, monkeypatch):
    monkeypatch.setattr(compiler, "_NARROW_INDICES", 0)
    check(compile_for_gpu, text, 1, m=[5], a=[3], b=[5], c=[7])


def test_the_fastest_plan_wins_and_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    plans = [replace(planning.Plan(16, 16, 16), rows=rows) for rows in (16, 32, 64)]
    monkeypatch.setattr(products, "product_plans", lambda *problem: plans)
    times = [3.0, 1.0, 2.0]
    monkeypatch.setattr(Device, "seconds", lambda device, work: work() or times.pop(0))
    source = program("main(a: f32[m, 16], b: f32[16, 16]):\n return matmul(a, b)")
    for _ in range(2):
        engine = build_engine(open_source(source), Target(Options(), candidates=3))
        for rows in (40, 50):  # they round up to one power of two
            feeds = random_feeds(source, m=rows)
            assert_same(engine.run(feeds), source.evaluate(feeds))
        [kernel] = engine._variants.recent[0].executable.workspace.tuner._chosen.values()
        assert "tl.arange(0, 32)[:, None]" in kernel.code.text and not times

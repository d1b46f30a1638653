"""Any plan must give the right result, since timing decides which one runs."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

import fusile
from fusile.targets.gpu import Target
from fusile.targets.gpu.codegen.arch import SWITCH, Arch
from fusile.targets.gpu.kernels import attention, chains, cumulative, products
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
    floor = 300**0.5 if dtype == "f32" else None  # the size of such a sum, whose order differs from NumPy's
    check(compile_for_gpu, LAYERS[name].format(t=dtype), 3, floor, m=[9, 13], k=[257, 300])


def test_a_small_grid_is_split_along_the_depth_and_a_large_one_is_not():
    half = np.dtype(np.float16)
    assert planning.product_plans(1, 49, 512, 4608, half, False, LARGE_GPU)[0].splits > 1
    assert {plan.splits for plan in planning.product_plans(1, 8192, 4096, 4608, half, False, LARGE_GPU)} == {1}


@pytest.mark.parametrize(
    ("repeat", "precision", "depth", "splits"),
    [(1, None, 32, 1), (3, None, 16, 1), (2, "fp16", 32, 1), (1, "bf16", 32, 1), (3, None, 32, 4)],
)
def test_attention_is_one_kernel(repeat, precision, depth, splits, monkeypatch, kernels_of):
    monkeypatch.setattr(attention, "attention_plans", lambda *problem: [planning.Plan(32, 16, depth, splits, stages=2)])
    source = program(ATTENTION.format(repeat=repeat, shared=6 // repeat).replace(", d]", ", 24]"))
    engine = compile_for_gpu(source, precision=precision)
    for rows, keys in [(1, 1), (35 if splits == 1 else 2, 40), (3, 0)]:
        feeds = random_feeds(source, m=rows, n=keys)
        feeds["mask"][0, 0, 0] = feeds["mask"][1, 0, :, :17] = -np.inf  # a whole row, and more than a block of each
        assert_same(engine.run(feeds), source.evaluate(feeds), {None: 1e-5, "fp16": 5e-3, "bf16": 4e-2}[precision])
    kernels = kernels_of(engine, random_feeds(source))
    assert "online_attention" in kernels and "matmul" not in kernels


@pytest.mark.parametrize(("dtype", "precision"), [("f32", "fp16"), ("f16", None), ("bf16", None)])
def test_attention_with_no_mask_is_one_kernel_in_16_bits(dtype, precision, kernels_of):
    source = program(f"main(q: {dtype}[2, 8, 8], v: {dtype}[2, 8, 5]):\n return matmul(softmax(matmul(q, q)), v)")
    engine, feeds = compile_for_gpu(source, precision=precision), random_feeds(source)
    assert_same(engine.run(feeds), source.evaluate(feeds), 4e-2 if dtype == "bf16" else 5e-3)
    assert [name for name in kernels_of(engine, feeds) if name != "convert"] == ["online_attention"]


SOFTMAXES = {
    "plain": "softmax(s)",
    "guarded": "div(powers, max(reduce_sum(powers, axes=[1]), literal(f32[()](1))))",
}


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_masked_rows_keep_their_meaning(name, splits, kernels_of, monkeypatch):
    monkeypatch.setattr(attention, "attention_plans", lambda *problem: [planning.Plan(16, 16, 16, splits)])
    source = program(f"""main(q: f32[5, 8], k: f32[8, 27], v: f32[27, 3], mask: f32[5, 27]):
        s = add(matmul(q, k), mask)
        powers = exp(sub(s, max(reduce_max(s, axes=[1]), literal(f32[()](-3.4028234663852886e38)))))
        return matmul({SOFTMAXES[name]}, v)""")
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    feeds["mask"][:4] += np.float32([[-np.inf], [np.inf], [np.nan], [-3.4e38]])
    assert_same(engine.run(feeds), source.evaluate(feeds))
    assert kernels_of(engine, feeds) == ["online_attention"]


@pytest.mark.parametrize(
    "ending",
    ["matmul(p, v), p", "matmul(softmax(s, axis=0), v)", "matmul(p, v), s", "matmul(p, s)", "matmul(exp(s), v)"],
)
def test_what_only_looks_like_attention_is_left_alone(ending, kernels_of):
    source = program(f"main(q: f32[8, 8], v: f32[8, 8]):\n s = matmul(q, q)\n p = softmax(s)\n return {ending}")
    engine, feeds = compile_for_gpu(source), random_feeds(source)
    assert_same(engine.run(feeds), source.evaluate(feeds))
    assert "online_attention" not in kernels_of(engine, feeds)


@pytest.mark.parametrize(
    "text", [LAYERS["odd channels"].format(t="f32"), CHAINS["gather rows"], CHAINS["normalization"]]
)
def test_indices_of_64_bits(text, monkeypatch):
    monkeypatch.setattr(compiler, "NARROW_INDICES", 0)
    check(compile_for_gpu, text, 1, m=[5], a=[3], b=[5], c=[7])


PRODUCT = program("main(a: f32[m, 16], b: f32[16, 16]):\n return matmul(a, b)")


@pytest.fixture
def times(monkeypatch, tmp_path):
    """Products have plans of 16, 64 and 32 rows. The first is the plainest, and they are timed in this order."""
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(products, "product_plans", lambda *problem: [planning.Plan(n, 16, 16) for n in (16, 32, 64)])
    monkeypatch.setattr(fusile.api, "find_target", lambda name, options: Target(options, candidates=3))
    seconds = [3.0, 2.0, 1.0]
    monkeypatch.setattr(Device, "seconds", lambda device, work: work() or seconds.pop(0))
    return seconds


def winning_rows(engine):
    for rows in (40, 50):  # they round up to one power of two
        feeds = random_feeds(PRODUCT, m=rows)
        assert_same(engine.run(feeds), PRODUCT.evaluate(feeds))
    [kernel] = engine._variants.recent[0].executable.workspace.tuner._chosen.values()
    return int(re.search(r"tl.arange\(0, (\d+)\)\[:, None]", kernel.phases[0].code.text)[1])


def test_the_fastest_plan_wins_and_is_remembered(times):
    assert [winning_rows(fusile.compile(PRODUCT, "gpu")) for _ in range(2)] == [32, 32] and not times


def test_a_saved_engine_keeps_its_plans(times, tmp_path, monkeypatch, compilations):
    engine = fusile.compile(PRODUCT, "gpu")
    assert winning_rows(engine) == 32
    engine.save(tmp_path / "product.fusile")
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "another machine"))
    assert winning_rows(fusile.load(tmp_path / "product.fusile")) == 32 and len(compilations) == 1


@pytest.mark.parametrize("fault", ["a wrong sum", "no result"])
def test_a_plan_that_gives_other_results_is_dropped(times, monkeypatch, fault):
    write = products.MatrixProduct.write

    def miscompiled(self, k, plan, result, a, b):
        if plan.rows == 32 and fault == "no result":
            k.programs()
        else:
            write(self, k, plan, result, a.masked(k.lanes(16, 1) < 15) if plan.rows == 32 else a, b)

    monkeypatch.setattr(products.MatrixProduct, "write", miscompiled)
    with pytest.warns(RuntimeWarning, match=r"other results with Plan\(rows=32"):
        assert winning_rows(fusile.compile(PRODUCT, "gpu")) == 64


def test_a_switch_takes_tickets_out_of_the_plans(monkeypatch):
    monkeypatch.setenv(SWITCH, "tickets,graphs")
    arch = replace(LARGE_GPU, off=Device().arch.off)
    assert {plan.splits for plan in planning.product_plans(1, 49, 512, 4608, np.dtype("f2"), False, arch)} == {1}
    monkeypatch.setenv(SWITCH, "ticket")
    with pytest.raises(fusile.FusileError, match=r"\['ticket'\], but only .*'tickets'"):
        fusile.compile(PRODUCT, "gpu")


def test_few_long_rows_are_shared_and_many_are_not():
    half = np.dtype(np.float16)
    assert planning.attention_plans(3, 4, 4096, 64, half, LARGE_GPU)[0].splits > 1
    assert planning.attention_plans(384, 128, 128, 64, half, LARGE_GPU)[0].splits == 1
    assert planning.row_plans(1, 1 << 17, True, LARGE_GPU)[0].splits > 1
    assert planning.row_plans(4096, 1 << 17, True, LARGE_GPU)[0].splits == 1


SHARED_ROWS = {
    "softmax": "main(x: f32[a, b]):\n return softmax(x)",
    "halves across memory": "main(x: bf16[b, a]):\n return softmax(x, axis=0)",
    "a result for each row": """main(x: f32[a, b], y: f32[a, 1]):
        return add(reduce_sum(exp(sub(x, reduce_max(x, axes=[1]))), axes=[1]), y)""",
    "types": """main(x: i8[a, b], y: bool[a, b], z: i64[a, b]):
        return reduce_min(x, axes=[1]), reduce_max(y, axes=[1]), reduce_prod(z, axes=[1])""",
    "running sums": "main(x: f32[a, b], y: i32[b, a]):\n return cumulative_sum(x, axis=1), cumulative_sum(y, axis=0)",
}


@pytest.mark.parametrize("name", SHARED_ROWS)
def test_rows_that_programs_share(name, monkeypatch):
    for module in (chains, cumulative):
        monkeypatch.setattr(module, "row_plans", lambda *problem: [planning.Plan(2, 16, splits=4, looped=True)])
    check(compile_for_gpu, SHARED_ROWS[name], 4, a=[1, 3], b=[5, 64, 70])

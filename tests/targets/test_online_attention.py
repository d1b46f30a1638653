"""Attention whose queries are the lanes, against the program's meaning."""

import numpy as np
import pytest

from fusile.passes import run_passes
from fusile.targets import Options, cpu
from fusile.targets.cpu.codegen.isa import isa_with
from tests.oracle import assert_same
from tests.programs import WIDTHS, compile_for, launched, names, program, random_feeds

SELF = """main(q: f32[b, n, 4, {depth}], k: f32[{keys}], v: f32[b, {shared}, n, {width}], mask: {mask}):
    s = matmul(transpose(q, order=[0, 2, 1, 3]), transpose(k, order={order}), repeat={repeat})
    p = softmax({scores})
    return tanh(matmul({weights}, v, repeat={repeat}))"""
MASKS = {
    "f32[b, 1, n, n]": "add(s, mask)",
    "f32[b, 1, 1, n]": "add(mul(s, literal(f32[()](0.5))), mask)",
    "f32[n, 1]": "mul(s, mask)",
    "bool[n, n]": "where(mask, s, literal(f32[()](-1e4)))",
    "f16[4, 1, n]": "add(s, convert(mask, dtype=dtype.f32))",
    "f32[n, n]": "add(s, transpose(mask, order=[1, 0]))",
    "f32[1]": "s",
}
ZEROED = "where(isnan(p), literal(f32[()](0)), p)"


def attention(mask="f32[b, 1, n, n]", depth=8, width=8, repeat=1, turned=False, weights="p"):
    keys = f"b, {4 // repeat}, {depth}, n" if turned else f"b, {4 // repeat}, n, {depth}"
    order = [0, 1, 2, 3] if turned else [0, 1, 3, 2]
    return program(SELF.format(**locals(), shared=4 // repeat, scores=MASKS[mask]))


@pytest.mark.parametrize("seed", range(21))
def test_any_sizes_masks_and_layouts(seed):
    rng = np.random.default_rng(seed)
    depth, width = rng.choice([1, 5, 16, 40], 2)
    source = attention([*MASKS][seed % 7], depth, width, rng.choice([1, 2, 4]), turned=rng.random() < 0.3)
    engine = compile_for(source, [*WIDTHS.values()][seed // 7])
    for batch, length in [(1, 0), (0, 3), (1, 1), (2, 17), (1, 96), (1, 97), (1, int(rng.integers(190, 600)))]:
        feeds = random_feeds(source, seed, b=batch, n=length)
        assert_same(engine.run(feeds), source.evaluate(feeds), floor=depth**0.5)
    assert launched(engine, feeds)[-1] == "fused" and engine.host_steps == []
    assert "online_attention" in str(engine._variants.recent[0].executable.module)


@pytest.mark.parametrize("weights", ["p", ZEROED])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_hidden_keys(weights, hidden):
    """Whole blocks are hidden, before the keys that count and after them. Some rows see none, and one meets a NaN."""
    source = attention(weights=weights)
    feeds, (row, key) = random_feeds(source, b=1, n=400), np.ogrid[:400, :400]
    feeds["mask"][...] = np.where((key <= row) & (key > row - 90) & (row % 50 != 7), 0, hidden)
    feeds["mask"][0, 0, 3, 399] = np.nan
    feeds["mask"][0, 0, 200, 0] = np.inf
    with np.errstate(invalid="ignore"):
        [expected] = source.evaluate(feeds)
    assert np.isnan(expected[0, 0, [3, 200]]).all() == (weights == "p")
    assert_same(compile_for(source).run(feeds), [expected], 1e-3 if hidden == -1e4 else 1e-5, floor=1)


@pytest.mark.parametrize("slope", [-3, 3])
def test_scores_that_keep_rising_or_falling(slope):
    source = attention("f32[b, 1, 1, n]")
    feeds = random_feeds(source, b=1, n=300)
    feeds["mask"][...] = np.arange(300) * slope / 10
    assert_same(compile_for(source).run(feeds), source.evaluate(feeds), floor=1)


@pytest.mark.parametrize(
    ("queries", "kernel"), [("1", "strip_attention"), ("m", "strip_attention"), ("64", "online_attention")]
)
def test_few_queries_stay_in_strips(queries, kernel):
    text = f"main(q: f32[2, {queries}, 8], k: f32[2, 8, n], v: f32[2, n, 8]):\n return matmul(softmax(matmul(q, k)), v)"
    engine = compile_for(source := program(text))
    assert launched(engine, random_feeds(source)) == [kernel]
    for keys in (0, 5, 200):
        feeds = random_feeds(source, n=keys)
        assert_same(engine.run(feeds), source.evaluate(feeds), floor=1)


@pytest.mark.parametrize(("tokens", "kernel"), [(128, "online_attention"), (600, "strip_attention")])
def test_only_long_attention_is_worth_bfloat16(tokens, kernel):
    text = f"main(q: f32[{tokens}, 64], k: f32[64, {tokens}]):\n return matmul(softmax(matmul(q, k)), q)"
    source, isa = program(text), isa_with("x86_64-unknown-linux-gnu", "x86-64", ["avx512f", "avx512vl", "avx512bf16"])
    run_passes(source.main, cpu.Target(Options(precision="bf16"), isa).passes())
    assert f"lowered.{kernel}" in names(source)

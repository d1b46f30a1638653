from dataclasses import replace

import numpy as np
import pytest

import fusile
from fusile.targets import Options, cpu
from fusile.targets.cpu.planning import plans as planning
from tests.oracle import assert_same, node_model, run_onnxruntime
from tests.programs import WIDTHS, compile_for, program, random_feeds
from tests.targets.test_operators import ATTENTION, AWKWARD, check


@pytest.mark.parametrize(("repeat", "rows"), [(1, "m"), (3, "m"), (2, "301")])
def test_attention_is_one_kernel(compiled, repeat, rows):
    text = ATTENTION.format(repeat=repeat, shared=6 // repeat).replace(" m,", f" {rows},")
    check(compiled, text, 5, m=[1, 7, 230], n=[1, 17, 33, 400], d=[5, 16])
    source, events = program(text), []
    compiled(source)._trace(random_feeds(source), events.append)
    assert {event.instruction.op.name for event in events} & {"lowered.fused", "lowered.strip_attention"} == {
        "lowered.strip_attention"
    }


@pytest.mark.parametrize("vectors", [1, 3, 4])
def test_no_tile_of_scores_reaches_into_the_next_row(vectors, monkeypatch):
    def with_tile(at, plans):
        return replace(plans[0], microkernel=replace(plans[0].microkernel, rows=2, vectors=vectors))

    monkeypatch.setattr(planning, "likeliest", with_tile)
    text = "main(q: f32[2, m, 8], k: f32[2, 8, n], v: f32[2, n, 40]):\n return matmul(softmax(matmul(q, k)), v)"
    engine = compile_for(source := program(text), WIDTHS["8 lanes"])
    for keys in range(1, 70, 3):
        feeds = random_feeds(source, m=9, n=keys)
        assert_same(engine.run(feeds), source.evaluate(feeds), floor=1)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("channels", "filters", "pads"), [(19, 70, [1, 1, 1, 1]), (3, 5, [2, 0, 0, 2])])
def test_winograd(size, channels, filters, pads, compiled, monkeypatch, rng):
    monkeypatch.setattr(planning, "likeliest", lambda at, plans: next(plan for plan in plans if size in plan.winograd))
    source = program(f"main(x: f32[n, {channels}, h, w], skip: f32[n, {filters}, h, w]):\n pass")
    main, (x, skip) = source.main, source.main.parameters.values()
    weights = main.add_literal(rng.standard_normal((filters, channels, 3, 3), np.float32))
    main.add_instruction(
        fusile.make_op("add"), main.add_instruction(fusile.make_op("convolution", pads=pads), x, weights), skip
    )
    floor = size * (9 * channels) ** 0.5  # a sum's size, which the transforms of a larger tile magnify more
    check(compiled, source.to_text(), 5, floor, n=[1, 3], h=AWKWARD[:9], w=AWKWARD[:11])
    feeds = random_feeds(source, h=5, w=9)
    expected = source.evaluate(feeds)
    fusile.passes.run_passes(main, cpu.Target(Options()).passes())
    assert "winograd_convolution" in str(source)
    assert_same(source.evaluate(feeds), expected, floor=floor)


@pytest.mark.parametrize("seed", range(12))
def test_winograd_on_any_window(seed, monkeypatch):
    """Long windows, groups, dilations, and a stride on one axis, in one to three dimensions."""
    rng, rank, size = np.random.default_rng(seed), seed % 3 + 1, (2, 4)[seed % 2]
    monkeypatch.setattr(planning, "likeliest", lambda at, plans: next(plan for plan in plans if size in plan.winograd))
    groups, channels, filters = (int(rng.choice(each)) for each in ([1, 3], [2, 8, 19], [3, 16, 35]))
    window, strides, free = rng.choice([1, 2, 3, 4, 7][: 6 - rank], rank), rng.integers(1, 3, rank), rng.integers(rank)
    window[free], strides[free], dilations = max(window[free], 2), 1, rng.integers(1, 4, rank)
    x = rng.standard_normal((2, groups * channels, *(window - 1) * dilations + rng.integers(1, 12, rank)), np.float32)
    weights = {"w": rng.standard_normal((groups * filters, channels, *window), np.float32)}
    geometry = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": rng.integers(0, 3, 2 * rank)}
    model = node_model("Conv", {"x": x}, weights, symbolic=seed > 7, group=groups, **geometry)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = groups * channels
    isa, source, expected = [*WIDTHS.values()][seed // 4], fusile.parse_onnx(model), run_onnxruntime(model, {"x": x})
    assert_same(compile_for(model, isa).run({"x": x}), expected, 1e-3, 1)
    fusile.passes.run_passes(source.main, cpu.Target(Options(), isa).passes())
    assert "winograd_convolution" in str(source)
    assert_same(source.evaluate({"x": x}), expected, 1e-3, 1)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "window"),
    [(8, 4, 4, [3, 3]), (6, 8, 8, [2, 3]), (12, 1, 2, [3, 1, 2]), (16, 2, 1, [9]), (6, 3, 2, [1, 1])],
)
def test_narrow_groups_share_a_vector(groups, channels, filters, window, rng):
    rank, isa = len(window), WIDTHS["16 lanes"]
    feeds = {"x": rng.standard_normal((2, groups * channels, *[5, 6, 21][-rank:]), np.float32)}
    weights = {"w": rng.standard_normal((groups * filters, channels, *window), np.float32)}
    geometry = {"strides": [1 + channels % 2] * rank, "dilations": [1 + groups % 4 // 2] * rank, "pads": [1] * 2 * rank}
    model, events = node_model("Conv", feeds, weights, symbolic=rank > 1, group=groups, **geometry), []
    engine = compile_for(model, isa)
    assert_same(engine.run(feeds), run_onnxruntime(model, feeds), 1e-5, 1)
    engine._trace(feeds, events.append)
    assert "lowered.convolution" in {event.instruction.op.name for event in events}


@pytest.mark.parametrize("columns", [16, 250, 400, 1000])  # from one panel in a task to six
@pytest.mark.parametrize("depth", [12, 20, 7])
def test_a_single_row_takes_few_panels_in_parts(compiled_once, depth, columns, rng):
    source, weights = program(f"main(x: f32[n, {depth}]):\n pass"), rng.standard_normal((depth, columns), np.float32)
    source.main.add_instruction(fusile.make_op("matmul"), source.main.parameters["x"], source.main.add_literal(weights))
    feeds = random_feeds(source, n=1)
    assert_same(compiled_once(source).run(feeds), [feeds["x"] @ weights])


@pytest.mark.parametrize(
    ("source", "result", "compiles"),
    [("f32", "int32", True), ("u64", "float64", True), ("f16", "int16", False), ("u8", "bool", False)],
)
def test_a_bitcast_keeps_every_bit(source, result, compiles, rng):
    engine = compile_for(program(f"main(x: {source}[n]):\n return bitcast(x, dtype='{result}')"))
    [(_, shape)] = engine.inputs
    x = rng.integers(2 if result == "bool" else 256, size=999 * shape.dtype.itemsize, dtype=np.uint8).view(shape.dtype)
    assert engine.run({"x": x})[0].tobytes() == x.tobytes()
    assert (engine.host_steps == []) == compiles

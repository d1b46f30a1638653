"""`fusile.quantize`: its modes, its ranges, its report, and its search for the layers that need wider formats."""

import numpy as np
import pytest

import fusile
from fusile import FusileError
from fusile.ir.builtins import Literal
from fusile.targets.cpu.codegen.isa import Isa
from fusile.tools.quantize import recipe
from fusile.tools.quantize.recipe import MODES
from fusile.tools.quantize.rounding import FP8, INT4, Format, round_to_nearest
from fusile.tools.quantize.statistics import Range
from fusile.tools.verify import relative_error
from tests.networks import NETWORKS
from tests.oracle import parse_model, run_onnxruntime

# Each mode's error on the small networks lies between a hundredth of this, and this.
BOUNDS = dict(zip(MODES, [0.04, 0.04, 0.02, 0.2, 0.2, 0.12, 0.002, 0.016], strict=True))


def quantize(model, mode="int8", **options):
    return fusile.quantize(model, mode, **{"target": "ref", **options})


def normal(*dims, seed=0):
    return np.random.default_rng(seed).standard_normal(dims, np.float32)


def chain(*matrices):
    """Products named l0, l1 and so on, one after the other."""
    nodes = "\n".join(f"[l{at}] x{at + 1} = MatMul(x{at}, w{at})" for at in range(len(matrices)))
    kind = {"float32": "float", "float16": "float16", "float64": "double"}[matrices[0].dtype.name]
    header = f"g ({kind}[n, {len(matrices[0])}] x0) => ({kind}[n, m] x{len(matrices)})"
    return parse_model(f"{header} {{ {nodes} }}", weights={f"w{at}": data for at, data in enumerate(matrices)})


def rows(count, width=32, seed=100):
    return [{"x0": normal(8, width, seed=seed + at)} for at in range(count)]


def literals(program, dtype):
    return [at.op.data for at in program.main if isinstance(at.op, Literal) and at.dtype.name == dtype and at.dims]


def rounded(matrix, format):
    return round_to_nearest(matrix[np.newaxis], format).values[0]


def error_of(program, model, feeds):
    return relative_error(program.evaluate(feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NETWORKS)
def test_each_mode_is_close_and_smaller_and_reports_its_true_error(name, mode):
    model, feeds = NETWORKS[name]()
    program = quantize(model, mode, calibration=[feeds(4, size) for size in (20, 21, 22)], held_out=[feeds(2, 23)])
    error, report = error_of(program, model, feeds(2, 23)), program.report
    assert BOUNDS[mode] / 100 < error < BOUNDS[mode]
    assert report.output_errors == {"y": pytest.approx(error, rel=0.02)}
    assert report.bytes < 0.75 * report.float_bytes
    assert len(report.layers) >= 5 and all(0 < layer.error < BOUNDS[mode] for layer in report.layers)
    assert (program.inputs, program.outputs) == (fusile.parse_onnx(model).inputs, fusile.parse_onnx(model).outputs)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("resnet", "int8"),
        ("mobilenet", "int8"),
        ("bert", "int8-dynamic"),
        ("bert", "int4-dynamic"),
        ("bert", "int4-weights"),
        ("bert", "fp8"),
    ],
)
def test_the_cpu_runs_quantized_programs_in_kernels(name, mode):
    model, feeds = NETWORKS[name]()
    program = quantize(model, mode, calibration=[feeds(4, 20)])
    engine = fusile.compile(program)
    assert relative_error(engine.run(feeds(2, 9)), program.evaluate(feeds(2, 9))) < 0.005
    assert engine.host_steps == []


def test_batch_norms_are_folded_and_residuals_read_the_stored_input():
    model, feeds = NETWORKS["resnet"]()
    main = quantize(model, calibration=[feeds(1, 20)]).main
    convolutions = [at for at in main if at.op.name == "convolution"]
    assert {operand.op.name for at in convolutions for operand in at.inputs} == {"dequantizelinear"}
    assert {reader.op.name for at in convolutions for reader in at.readers} == {"add"}
    [pool] = (at for at in main if at.op.name == "max_pool")
    assert pool.dtype == np.uint8


def test_the_given_program_is_left_alone():
    program, twin = (fusile.parse_onnx(chain(normal(32, 8))) for _ in range(2))
    assert quantize(program, calibration=rows(1)) != twin and program == twin


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int8-weights", "int4-dynamic", "int4-weights", "fp8"])
def test_each_channel_has_its_own_scale(mode):
    weights = normal(32, 6) * np.float32([1e-6, 1e-3, 1, 1e3, 1e6, 0])
    [feeds] = samples = rows(1)
    [y] = quantize(chain(weights), mode, calibration=samples).evaluate(feeds)
    assert max(map(relative_error, y.T, (feeds["x0"] @ weights).T)) < BOUNDS[mode]


@pytest.mark.parametrize("seed", range(5))
def test_weights_round_to_the_nearest_step(seed):
    weights = np.random.default_rng(seed).standard_t(3, (32, 20)).astype(np.float32) * np.float32(1e8 ** (seed - 2))
    peaks = np.abs(weights).max(0)
    assert (np.abs(rounded(weights, Format.int8()) - weights) <= peaks / 253).all()
    assert (np.abs(rounded(weights, FP8) - weights) <= np.abs(weights) / 16 + peaks / 2**17).all()


@pytest.mark.parametrize("seed", range(5))
def test_searched_scales_beat_those_of_the_extremes(seed):
    weights = np.random.default_rng(seed).standard_t(5, (32, 200)).astype(np.float32) * np.float32(1e6 ** (seed - 2))
    low, high = weights.min(0, initial=0), weights.max(0, initial=0)
    zeros = np.rint(-low / (scales := (high - low) / 15))
    plain = ((np.rint(weights / scales) + zeros).clip(0, 15) - zeros) * scales
    assert relative_error(rounded(weights, INT4), weights) < 0.99 * relative_error(plain, weights)


@pytest.mark.parametrize(
    ("depth", "mode", "size", "dtype", "dims"),
    [
        (64, "int4-weights", None, "uint4", (2, 32, 5)),
        (64, "int8-weights", 16, "int8", (4, 16, 5)),
        (64, "int8-weights", None, "int8", (64, 5)),
        (72, "int4-weights", 32, "uint4", (3, 24, 5)),
        (37, "int4-weights", 32, "int8", (37, 5)),
    ],
)
def test_groups_divide_the_depth(depth, mode, size, dtype, dims):
    program = quantize(chain(normal(depth, 5)), mode, group_size=size)
    assert literals(program, dtype)[0].shape == dims
    assert [layer.format for layer in program.report.layers] == [dtype.removeprefix("u")]


@pytest.mark.parametrize("percentile", [90, 99, 99.9, 100])
def test_ranges_are_numpys_percentiles(percentile, rng):
    data = (rng.standard_t(2, (5, 4000, 3)) + 0.2).astype(np.float32)
    seen = Range(percentile)
    for sample in data:
        seen.add(sample)
    assert seen.ends == pytest.approx(np.percentile(data, [100 - percentile, percentile]), rel=0.015)


@pytest.mark.parametrize(("values", "expected"), [([2, 3], (0, 3)), ([0] * 999 + [-5], (-5, 0)), ([0], (0, 0))])
def test_a_range_holds_zero_and_never_collapses(values, expected):
    seen = Range(99)
    seen.add(np.float32(values))
    assert seen.ends == expected


def test_a_percentile_ignores_an_outlier():
    model, samples = chain(normal(32, 8)), rows(20)
    samples[3]["x0"][0] *= 1000
    min_max, clipped = (quantize(model, calibration=samples, percentile=each) for each in (100, 99.5))
    assert error_of(clipped, model, samples[0]) < 0.05 < 0.5 < error_of(min_max, model, samples[0])


def test_the_bias_gives_back_what_rounding_takes_on_average():
    """Inputs with a large mean make the weights' rounding errors add up."""
    weights = normal(8, 3, 3, 3)
    model = parse_model(
        "g (float[1, 6, 40, 40] x) => (float[1, 8, 38, 38] y) { y = Conv<group = 2>(x, w) }", 21, {"w": weights}
    )
    feeds = {"x": normal(1, 6, 40, 40) + np.float32([9, 1, 5, 2, 8, 4])[:, None, None]}
    misses = quantize(model, calibration=[feeds]).evaluate(feeds)[0] - run_onnxruntime(model, feeds)[0]
    assert (np.abs(misses.mean((0, 2, 3))) < 0.15 * misses.std((0, 2, 3))).all()


def test_dynamic_ranges_follow_each_call():
    model = chain(normal(32, 8))
    program = quantize(model, "int8-dynamic")
    for factor in (1e-12, 1, 1e12, 0):
        assert error_of(program, model, {"x0": normal(4, 32) * np.float32(factor)}) < 0.02


def test_a_generator_may_reuse_its_buffer():
    def samples():
        buffer = np.empty((8, 32), np.float32)
        for sample in rows(3):
            buffer[:] = sample["x0"]
            yield {"x0": buffer}

    model = chain(normal(32, 8))
    assert quantize(model, calibration=samples()) == quantize(model, calibration=rows(3))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4-weights"])
def test_models_of_other_float_types(dtype, mode):
    model, feeds = chain(normal(32, 8).astype(dtype)), {"x0": normal(8, 32, seed=1).astype(dtype)}
    assert 1e-3 < error_of(quantize(model, mode, calibration=[feeds]), model, feeds) < BOUNDS[mode]


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_norms_softmax_and_sums_stay_in_float32(mode):
    main = quantize(NETWORKS["bert"]().model, mode).main
    assert {at.dtype.itemsize for at in main if at.op.name == "matmul"} == {2}
    assert {at.dtype.name for at in main if at.op.name in ("exp", "sqrt", "reduce_sum")} == {"float32"}


def test_weights_that_a_format_cannot_hold_stay_as_they_are():
    large, masked = normal(32, 32) * 1e5, normal(32, 32)
    masked[0, 0] = -np.inf
    assert [layer.name for layer in quantize(chain(large, normal(32, 4)), "fp16").report.layers] == ["l1"]
    assert [layer.name for layer in quantize(chain(large, masked), "int8-weights").report.layers] == ["l0"]


@pytest.mark.parametrize("again", ["int8-weights", "fp16"])
def test_quantized_layers_are_not_quantized_again(again):
    first = quantize(chain(normal(32, 32), normal(32, 4)), "int4-weights", exclude=["l1"])
    second = quantize(first, again)
    assert [layer.name for layer in second.report.layers] == ["l1"]
    assert list(map(Literal, literals(second, "uint4"))) == list(map(Literal, literals(first, "uint4"))) != []


def test_operators_choose_the_layers():
    model, _ = NETWORKS["bert"]()
    for operator, count in (("gather", 1), ("matmul", 5), ("convolution", 0)):
        program = quantize(model, "int8-weights", operators=[operator])
        assert [layer.operator for layer in program.report.layers] == [operator] * count
        assert len(literals(program, "int8")) == count


def test_a_sample_shows_the_rank_that_a_model_does_not_declare():
    model = chain(normal(32, 8))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert error_of(quantize(model, calibration=rows(2)), model, rows(1)[0]) < BOUNDS["int8"]
    with pytest.raises(FusileError, match="does not declare the shape"):
        quantize(model, "int8-weights")


def test_the_report_gives_each_layers_errors():
    first, second, [feeds] = normal(32, 16), normal(16, 8), rows(1)
    program = quantize(chain(first, second), "int8-weights", held_out=[feeds])
    x, (rough_first, rough_second) = feeds["x0"], (rounded(each, Format.int8()) for each in (first, second))
    layer, exact = program.report.layers[1], x @ first @ second
    assert (layer.name, layer.operator, layer.format, layer.sensitivity) == ("l1", "matmul", "int8", None)
    assert layer.weight_error == pytest.approx(relative_error(rough_second, second), rel=1e-3)
    assert layer.error == pytest.approx(relative_error(x @ first @ rough_second, exact), rel=1e-3)
    assert layer.accumulated_error == pytest.approx(relative_error(x @ rough_first @ rough_second, exact), rel=1e-3)
    assert f"{layer.error:.2e}" in str(program.report) and "1 held-out sample" in str(program.report)
    assert "not measured" in str(quantize(chain(first), "int8-weights").report)


def fragile_chain():
    """l1 makes one direction a hundred times as large as the others, and l2 gives it no weight."""
    matrices = [np.linalg.qr(normal(32, 32, seed=seed))[0] for seed in range(6)]
    turn = matrices.pop()
    matrices[1][:, 0] *= 100
    matrices[2][0] = 0
    matrices[1:3] = matrices[1] @ turn, turn.T @ matrices[2]
    return chain(*matrices)


def test_max_error_widens_the_most_sensitive_layers(target):
    model, samples = fragile_chain(), rows(8)
    program = quantize(model, calibration=samples, max_error=0.05, target=target)
    report = program.report
    assert [layer.format for layer in report.layers] == ["int8", "fp16", "fp16", "int8", "int8"]
    first, *fragile, third, last = (layer.sensitivity for layer in report.layers)
    assert min(fragile) > 5 * max(first, third, last)
    assert (report.held_out, report.samples, len(literals(program, "int8"))) == (True, 2, 3)
    assert max(error_of(program, model, sample) for sample in samples[1::4]) <= 0.05


@pytest.mark.parametrize("mode", MODES)
def test_a_tighter_bound_takes_more_bytes_and_ends_in_float(mode):
    model, held_out = fragile_chain(), rows(2, seed=200)
    options = {"calibration": rows(8), "held_out": held_out}
    [loose] = (first := quantize(model, mode, **options).report).output_errors.values()
    sizes = []
    for bound in (1.01 * loose, 0.7 * loose, 1e-12):
        program = quantize(model, mode, max_error=bound, **options)
        assert max(error_of(program, model, sample) for sample in held_out) <= bound + 1e-5
        sizes.append(program.report.bytes)
    assert first.bytes == sizes[0] < sizes[1] < sizes[2] == first.float_bytes


@pytest.mark.parametrize("mode", ["int4-dynamic", "int4-weights"])
def test_a_layer_falls_back_one_format_at_a_time(mode):
    model, bounds = chain(normal(32, 32)), (0.5, 0.03, 1e-3, 1e-6)
    reports = (quantize(model, mode, held_out=rows(1), max_error=bound).report for bound in bounds)
    assert [report.layers[0].format for report in reports] == ["int4", "int8", "fp16", "float"]


def mixed_rows(count, mixing, seed):
    return [{"x0": normal(64, len(mixing), seed=seed + at) @ mixing} for at in range(count)]


@pytest.mark.parametrize("mode", ["int8-weights", "int4-dynamic", "int4-weights"])
def test_later_weights_make_up_for_earlier_ones_where_inputs_are_correlated(mode):
    model, mixing = chain(normal(64, 24)), normal(64, 64, seed=1) * np.float32(0.85 ** np.arange(64))[:, None]
    [unseen] = mixed_rows(1, mixing, 50)
    blind, informed = (quantize(model, mode, calibration=data) for data in (None, mixed_rows(4, mixing, 2)))
    assert error_of(informed, model, unseen) < 0.5 * error_of(blind, model, unseen)


@pytest.mark.parametrize("count", [1, 8, 200])
def test_a_few_unrelated_rows_do_no_harm(count):
    model, unseen = chain(normal(64, 64)), {"x0": normal(200, 64, seed=2)}
    samples = [{"x0": normal(count, 64, seed=1)}]
    blind, informed = (quantize(model, "int4-weights", calibration=data) for data in (None, samples))
    assert error_of(informed, model, unseen) < 1.05 * error_of(blind, model, unseen)


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4-dynamic"])
def test_outliers_of_the_inputs_move_into_the_weights(mode):
    sizes = np.where(np.arange(64) % 32 == 5, np.float32(300), np.float32(1))
    model, (unseen, *samples) = chain(normal(64, 24) / sizes[:, None]), mixed_rows(5, np.diag(sizes), 1)
    assert error_of(quantize(model, "int8-dynamic"), model, unseen) > 0.3
    assert error_of(quantize(model, mode, calibration=samples), model, unseen) < BOUNDS[mode]


@pytest.mark.parametrize(("features", "limit"), [("+ssse3,+avx2", 64), ("+ssse3,+avx2,+avxvnni", 127)])
def test_weights_take_all_eight_bits_where_nothing_saturates(features, limit, monkeypatch):
    """On AVX2, a channel of `int8` takes them too if few of its weights are large."""
    monkeypatch.setattr(recipe, "host_isa", lambda: Isa("x86_64-unknown-linux-gnu", "x86-64", features, 32, 16))
    weights = np.sign(normal(48, 2))
    weights[0, 1] = 50
    [in_blocks], [static] = (
        literals(quantize(chain(weights), mode, calibration=data), "int8")
        for mode, data in (("int8-dynamic", None), ("int8", rows(20, 48)))
    )
    assert (np.abs(in_blocks).max(0).tolist(), np.abs(static).max(0).tolist()) == ([limit, limit], [limit, 127])


def test_a_place_whose_inputs_and_weights_are_both_huge_stays_in_floats():
    """The ordinary weights of its channel would round to zero. They decide that channel where the place is idle."""
    weights, (unseen, *samples) = normal(128, 16), mixed_rows(9, np.eye(128, dtype=np.float32), 1)
    weights[7, 3], unseen["x0"][:, 7] = 500, 0
    for sample in samples:
        sample["x0"][:, 7] *= 50
    program = quantize(chain(weights), calibration=samples)
    engine = fusile.compile(program)
    for feeds in (unseen, samples[0]):
        assert max(map(relative_error, engine.run(feeds)[0].T, (feeds["x0"] @ weights).T)) < BOUNDS["int8"]
    assert program.report.bytes < 0.5 * program.report.float_bytes and engine.host_steps == []


@pytest.mark.parametrize("groups", [1, 2])
def test_quiet_channels_of_an_image_get_finer_steps(groups, target):
    """The second convolution's input has one channel that is fifty times as loud. A residual reads it too."""
    text = f"""g (float[1, 8, 12, 12] x) => (float[1, 8, 6, 6] y) {{
        c = Conv(x, v)  r = Relu(c)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv<group = {groups}, pads = [1, 1, 1, 1]>(p, w)  y = Add(d, p)
    }}"""
    v, w = normal(8, 8, 1, 1), normal(8, 8 // groups, 3, 3, seed=1) / 8
    v[0] *= 50
    w[:, 0] /= 50
    model = parse_model(text, weights={"v": v, "w": w})
    unseen, *samples = ({"x": normal(1, 8, 12, 12, seed=seed)} for seed in range(2, 12))
    [y] = fusile.compile(quantize(model, calibration=samples), target).run(unseen)
    [exact] = run_onnxruntime(model, unseen)
    assert relative_error(y[:, 1:], exact[:, 1:]) < 0.03


def test_a_few_rows_fix_no_range():
    model, louder = chain(normal(256, 8)), {"x0": 3 * normal(4, 256)}
    few, many = (quantize(model, calibration=rows(count, 256)) for count in (1, 4))
    assert error_of(few, model, louder) < 0.02 and error_of(many, model, louder) > 0.1


def test_a_table_of_a_few_rows_stays_in_floats():
    text = "g (int64[n] i) => (float[n, 32] y) { [few] a = Gather(p, i)  [many] b = Gather(q, i)  y = Add(a, b) }"
    model = parse_model(text, weights={"p": normal(2, 32), "q": normal(40, 32)})
    assert [layer.name for layer in quantize(model, "int8-weights").report.layers] == ["many"]


def test_a_bound_holds_for_products_without_weights():
    model = parse_model("g (float[8, 32] x0) => (float[8, 8] y) { t = Transpose(x0)  y = MatMul(x0, t) }")
    free, bounded = (quantize(model, "fp16", held_out=rows(1), max_error=bound) for bound in (None, 1e-6))
    assert bounded.report.output_errors["y"] <= 1e-6 < free.report.output_errors["y"]


def test_held_out_samples_do_not_calibrate():
    model, samples = chain(normal(32, 8)), rows(2)
    assert quantize(model, calibration=samples, max_error=10) == quantize(model, calibration=samples[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "int8 needs calibration data"),
        ({"calibration": []}, "calibration data is empty"),
        ({"calibration": iter([])}, "calibration data is empty"),
        ({"held_out": []}, "held-out data is empty"),
        ({"calibration": [{"x0": normal(0, 32)}]}, "layer 'l0' is always empty"),
        ({"calibration": [*rows(1), {"x0": normal(1, 32) * np.nan}]}, "Sample 1 of the calibration data.*'x0'.*NaN"),
        ({"held_out": [{"x0": normal(1, 32) * np.inf}]}, "Sample 0 of the held-out data.*infinity"),
        ({"calibration": [{"x0": np.full((1, 32), 3e38, np.float32)}]}, "layer 'l1' holds NaN or infinity"),
        ({"calibration": rows(1)[0]}, "list of dicts"),
        ({"calibration": [normal(1, 32)]}, "Sample 0.*dict"),
        ({"calibration": [{"y": normal(1, 32)}]}, "missing input 'x0'"),
        ({"calibration": rows(1, width=5)}, "must be 32"),
        ({"mode": "int3"}, "no mode 'int3'"),
        ({"percentile": 0.999}, "percentile"),
        ({"mode": "fp16", "percentile": 99}, "calibrates no ranges"),
        ({"group_size": 32}, "group_size"),
        ({"mode": "int4-weights", "group_size": 0}, "at least 8"),
        ({"max_error": float("nan")}, "positive number"),
        ({"max_error": 0.1}, "held-out samples"),
        ({"operators": ["dot"]}, "choose from"),
        ({"exclude": "l0"}, "list of names"),
        ({"exclude": ["l7"]}, "no such layer"),
        ({"target": "tpu"}, "no target"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(FusileError, match=message):
        quantize(chain(normal(32, 32), normal(32, 8)), **{"calibration": rows(1), **options})


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_a_bar(progress, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    quantize(chain(normal(32, 8)), calibration=rows(2), progress=progress)
    printed = capsys.readouterr()
    assert ("calibrating" in printed.err, printed.out) == (progress, "")

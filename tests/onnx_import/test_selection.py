"""Operators that are steered by data: gathers, scatters, running totals and selections."""

import ml_dtypes
import numpy as np
import pytest

import fusile
from fusile.ir.parser import parse_module
from fusile.ir.printer import format_module
from fusile.ops.selection import UniqueRows
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, node_model, parse_model


def ints(*values):
    return np.array(values, np.int64)


def assert_general(kind, target, calls, weights=None, **options):
    assert_compiled_once(node_model(kind, calls[0], weights, **options), target, *calls)


def run(kind, target, feeds, weights=None, **options):
    return fusile.compile(node_model(kind, feeds, weights, **options), target).run(feeds)


@pytest.mark.parametrize(("axis", "dtype"), [(0, np.int64), (-1, np.int32)])
def test_gather_elements(target, rng, axis, dtype):
    sizes = [((3, 4, 5), (2, 3, 5)), ((2, 2, 2), (2, 1, 2)), ((2, 2, 2), (0, 2, 2)), ((40, 50, 60), (40, 50, 60))]
    calls = [{"x": rng.random(dims, np.float32), "i": rng.integers(-2, 2, picks, dtype)} for dims, picks in sizes]
    assert_general("GatherElements", target, calls, axis=axis)


@pytest.mark.parametrize("batch_dims", [0, 1])
@pytest.mark.parametrize("length", [1, 2])
def test_gather_nd(target, rng, batch_dims, length):
    model = parse_model(
        f"g (float[B, M, N] x, int64[B, K, {length}] i) => (y) {{ y = GatherND<batch_dims={batch_dims}>(x, i) }}"
    )
    sizes = [(2, 3, 19, 5), (3, 2, 2, 1), (2, 2, 2, 0)]
    calls = [{"x": rng.random((b, m, n), np.float32), "i": rng.integers(-2, 2, (b, k, length))} for b, m, n, k in sizes]
    assert assert_agrees(model, target, *calls).variants == 1


def test_the_length_of_an_index_may_be_unknown(target):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    calls = [{"x": x, "i": ints([1, 2], [0, 1])}, {"x": x, "i": ints([1, 2, 3], [0, 1, -1])}]
    assert_agrees(node_model("GatherND", calls[0]), target, *calls)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_combine_updates_at_one_place(target, rng, reduction):
    def call(dims, indices, updates):
        x, u = rng.random(dims, np.float32), rng.random(updates, np.float32)
        return {"x": x, "i": rng.integers(-2, 2, indices), "u": u}

    elements = [call((3, 4), (2, 7), (2, 7)), call((5, 2), (5, 1), (5, 1)), call((2, 2), (2, 0), (2, 0))]
    assert_general("ScatterElements", target, elements, axis=1, reduction=reduction)
    rows = [call((3, 4, 19), (6, 2), (6, 19)), call((2, 2, 3), (9, 2), (9, 3))]
    assert_general("ScatterND", target, rows, reduction=reduction)


def test_scatter_before_opset_11(target):
    feeds = {"x": np.zeros((2, 3), np.float32), "i": ints([1, 0]), "u": np.float32([[5, 6]])}
    assert_general("Scatter", target, [feeds], opset=9)


def test_scatter_leaves_a_shared_operand_alone(target):
    model = parse_model("""g (float[N] x, int64[N] i) => (y, z) {
        a = Neg(x)
        b = ScatterElements(a, i, a)
        y = ScatterElements<reduction="add">(b, i, x)
        c = Abs(x)
        d = ScatterElements(c, i, y)
        z = Add(c, d)
    }""")
    assert_agrees(model, target, {"x": np.float32([1, 2, 3, 4]), "i": ints(1, 2, 3, 0)})


@pytest.mark.parametrize(
    ("reduction", "x", "u", "expected"),
    [
        ("mean", np.int8([100, -7, 5]), np.int8([100, 101, 0]), np.int8([100, -4, 5])),
        ("mean", np.float16([6e4, 1, 5]), np.float16([6e4, 6e4, 2]), np.float16([6e4, 1.5, 5])),
        ("add", np.float16([2048, 1, 5]), np.float16([1, 1, 2]), np.float16([2050, 3, 5])),
        ("add", np.bool_([0, 1, 0]), np.bool_([1, 1, 0]), np.bool_([1, 1, 0])),
        ("max", np.float32([1, np.nan, 5]), np.float32([np.nan, 2, 3]), np.float32([np.nan, np.nan, 5])),
        ("min", np.uint8([200, 9, 5]), np.uint8([255, 130, 3]), np.uint8([130, 3, 5])),
    ],
)
def test_scatter_reductions_by_type(target, reduction, x, u, expected):
    results = run("ScatterElements", target, {"x": x, "i": ints(0, 0, 1), "u": u}, reduction=reduction, opset=29)
    assert_same(results, [expected], tolerance=0)


def test_an_empty_index_addresses_the_whole_tensor(target):
    feeds = {"x": np.float32([1, 2]), "i": np.zeros((2, 0), np.int64), "u": np.float32([[10, 20], [100, 200]])}
    assert_same(run("ScatterND", target, feeds, reduction="add", opset=29), [np.float32([111, 222])])


@pytest.mark.parametrize(
    ("kind", "operands", "options", "complaint"),
    [
        ("GatherElements", {"i": ints([0, 4], [0, 0])}, {"axis": 1}, "index 4 is outside axis 1, which has size 4"),
        ("GatherElements", {"i": np.zeros((4, 2), np.int64)}, {"axis": 1}, "axis 0, the indices have size 4"),
        ("GatherND", {"i": ints([0, 5], [0, 0])}, {}, "index 5 is outside axis 1"),
        ("GatherND", {"i": ints([-4], [0])}, {}, "index -4 is outside axis 0"),
        ("ScatterElements", {"i": ints([-(2**63)]), "u": np.float32([[1]])}, {}, f"index {-(2**63)} is outside"),
        ("ScatterND", {"i": ints([0, -5]), "u": np.float32([1])}, {}, "index -5 is outside axis 1"),
        ("ScatterND", {"i": ints([0]), "u": np.float32([[1, 2]])}, {}, "updates has size 2, where 4 is due"),
        ("TensorScatter", {"u": np.ones((3, 2), "f4"), "i": ints(0, 3, 0)}, {"axis": 1}, "index 4 is outside axis 1"),
        ("TensorScatter", {"u": np.ones((3, 1), "f4"), "i": ints(0, -1, 0)}, {"axis": 1}, "index -1 is outside"),
        ("ReverseSequence", {"i": ints(1, 2, 3, 4)}, {}, "outside axis 0"),
        ("ReverseSequence", {"i": ints(1, 2, 3, -1)}, {}, "outside axis 0"),
        ("Compress", {"i": np.bool_([0, 1, 0, 1])}, {"axis": 0}, "index 3 is outside axis 0"),
        ("TopK", {"k": ints(5)}, {"outputs": 2}, "cannot choose 5 of the 4"),
    ],
)
def test_an_index_out_of_range_is_an_error(target, kind, operands, options, complaint):
    with pytest.raises(fusile.FusileError, match=complaint):
        run(kind, target, {"x": np.zeros((3, 4), np.float32), **operands}, opset=24, **options)


def test_tensor_scatter_wraps_around(target):
    feeds = {"x": np.zeros((2, 3, 1), np.float32), "u": np.float32([[[1], [2]], [[3], [4]]]), "i": ints(5, 0)}
    expected = np.float32([[[2], [0], [1]], [[3], [4], [0]]])
    assert_same(run("TensorScatter", target, feeds, mode="circular", opset=24), [expected])


def test_reverse_sequence(target, rng):
    sizes = [(4, ints(4, 1, 2)), (2, ints(0, 2))]
    calls = [{"x": rng.random((time, len(lengths), 3), np.float32), "n": lengths} for time, lengths in sizes]
    assert_general("ReverseSequence", target, calls)


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (-1, 1, 1)])
def test_cumulative_sum(target, rng, axis, exclusive, reverse):
    calls = [{"x": rng.random(dims, np.float32)} for dims in [(3, 4, 21), (1, 1, 1), (2, 0, 3), (30, 40, 70)]]
    assert_general("CumSum", target, calls, {"axis": np.int32(axis)}, exclusive=exclusive, reverse=reverse)


def test_running_totals_of_halves_do_not_stall(target):
    [totals] = run("CumSum", target, {"x": np.ones(3000, np.float16)}, {"axis": np.int64(0)})
    assert_same(totals, np.arange(1, 3001).astype(np.float16), tolerance=0)


def test_cumulative_product(target):
    results = run("CumProd", target, {"x": np.int32([2, -3, 4])}, {"axis": np.int64(0)}, exclusive=1, opset=26)
    assert_same(results, [np.int32([1, 2, -6])])


def test_log_cum_sum_exp_keeps_infinities_and_range(target):
    x = np.float32([[-np.inf, -np.inf, -1000, 1000, 1000], [0, np.inf, np.inf, np.nan, 0]])
    expected = np.float32([[-np.inf, -np.inf, -1000, 1000, 1000.6931], [0, np.inf, np.inf, np.nan, np.nan]])
    assert_same(run("LogCumSumExp", target, {"x": x}, axis=1, opset=29), [expected], tolerance=1e-6)


@pytest.mark.parametrize(("axis", "largest", "dtype"), [(-1, 1, np.float32), (0, 0, np.float32), (0, 1, np.int64)])
def test_top_k_breaks_ties_by_place(target, rng, axis, largest, dtype):
    sizes = [((9, 11), 4), ((7, 7), 7), ((1, 1), 1), ((3, 3), 0), ((300, 400), 37)]
    calls = [{"x": rng.integers(-9, 9, dims).astype(dtype), "k": ints(k)} for dims, k in sizes]
    assert_general("TopK", target, calls, outputs=2, axis=axis, largest=largest)


@pytest.mark.parametrize(
    ("x", "largest", "expected"),
    [
        (np.float32([1, np.nan, np.inf, np.nan, 2]), 1, [1, 3, 2]),
        (np.float16([np.nan, 0, np.nan, -0.0]), 0, [1, 3, 0]),
        (np.array([1, -3, 2, 0.5], ml_dtypes.bfloat16), 1, [2, 0, 3]),
        (np.uint8([0, 200, 100, 255]), 1, [3, 1, 2]),
    ],
)
def test_top_k_orders_every_type(target, x, largest, expected):
    values, indices = run("TopK", target, {"x": x}, {"k": ints(3)}, outputs=2, largest=largest, opset=24)
    assert_same([values, indices], [x[expected], ints(*expected)])


def test_top_k_before_opset_10(target, rng):
    assert_general("TopK", target, [{"x": rng.random((2, 5), np.float32)}], outputs=2, k=2, opset=7)


def test_nonzero(target, rng):
    calls = [{"x": rng.integers(0, 2, dims).astype(np.float32)} for dims in [(3, 4, 5), (1, 7, 1), (2, 0, 2)]]
    calls += [{"x": np.float32([[[0, -0.0]]])}, {"x": np.float32([[[0, np.nan]]])}]
    assert_general("NonZero", target, calls)


@pytest.mark.parametrize("value", [0, 3])
def test_nonzero_of_a_scalar_has_no_rows(target, value):
    assert run("NonZero", target, {"x": np.array(value, np.int32)})[0].shape == (0, bool(value))


@pytest.mark.parametrize("options", [{}, {"axis": -1}])
def test_compress(target, rng, options):
    calls = [{"x": rng.random((2, 5), np.float32), "c": np.bool_(c)} for c in ([1, 0, 1], [0, 0], [0, 0, 0, 0, 1])]
    assert_general("Compress", target, calls, **options)


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 1}, {"axis": 0, "sorted": 0}])
def test_unique(target, rng, options):
    calls = [{"x": rng.integers(-1, 1, dims).astype(np.float32)} for dims in [(9, 2), (2, 9), (1, 1)]]
    assert_general("Unique", target, calls, outputs=4, **options)


@pytest.mark.parametrize(("dtype", "axis", "ascending"), [("f4", 0, 0), ("f2", None, 1), ("i8", 0, 1), ("?", None, 0)])
def test_unique_stays_out_of_python(rng, dtype, axis, ascending):
    pool = np.array([np.nan, -np.nan, 0, -0.0, np.inf, -1] if "f" in dtype else [0, 1, -(2**63), 2**63 - 1]).astype(
        dtype
    )
    calls = [rng.choice(pool, dims) for dims in [(700, 3), (0, 2), (1, 1), (5, 0), (33, 40), (64, 1)]]
    options = {"sorted": ascending} | ({} if axis is None else {"axis": axis})
    engine = fusile.compile(node_model("Unique", {"x": calls[0]}, outputs=4, **options))
    for x in calls:
        rows = x.reshape(-1, 1) if axis is None else x
        expected = UniqueRows(fusile.Dim("groups"), bool(ascending)).evaluate(rows)
        values, *found = engine.run({"x": x})
        assert [y.tolist() for y in found] == [y.tolist() for y in expected]
        assert values.tobytes() == rows[expected[0]].tobytes()
    assert engine.host_steps == []


def test_unique_of_nothing_and_of_strings(target):
    assert [y.shape for y in run("Unique", target, {"x": np.zeros((0, 3), np.float32)}, outputs=4)] == [(0,)] * 4
    assert run("Unique", target, {"x": np.array(["b", "a", "b"], object)})[0].tolist() == ["a", "b"]


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(target, rng, centered):
    sizes = [(2, 3, 40), (1, 1, 1), (1, 2, 0)]
    calls = [{"boxes": rng.random((b, n, 4), "f4"), "scores": rng.random((b, c, n), "f4")} for b, c, n in sizes]
    limits = {"limit": ints(2**63 - 1 if centered else 5), "iou": np.float32([0.3]), "score": np.float32([0.2])}
    model = node_model("NonMaxSuppression", calls[0], limits, center_point_box=centered)
    assert_compiled_once(model, target, *calls)


def test_suppression_with_tied_scores_and_limits_from_the_call(target, rng):
    fixed = {"boxes": rng.random((2, 60, 4), "f4"), "scores": rng.random((2, 3, 60), "f4").round(1)}
    cases = [(7, 0.4, 0.1), (0, 0.4, 0.1), (99, 0, 0.5), (99, 1, -1), (7, 0.4, 2)]
    calls = [
        {**fixed, "limit": ints(limit), "iou": np.float32([iou]), "score": np.float32([score])}
        for limit, iou, score in cases
    ]
    assert_compiled_once(node_model("NonMaxSuppression", calls[0]), target, *calls)


def test_suppression_without_a_limit_chooses_nothing(target, rng):
    feeds = {"boxes": rng.random((1, 5, 4), "f4"), "scores": rng.random((1, 2, 5), "f4")}
    assert run("NonMaxSuppression", target, feeds)[0].shape == (0, 3)


@pytest.mark.parametrize(
    "step",
    [
        "y = GatherElements<axis=1>(t, i)",
        'y = ScatterElements<reduction="add">(t, i, t)',
        "y = CumSum<reverse=1>(t, one)",
        "v, y = TopK<axis=0>(t, one)",
        "y = NonZero(t)",
        "y = Unique<axis=0>(t)",
    ],
)
def test_transposed_operands_and_the_text_form(target, rng, step):
    model = parse_model(f"""g (float[A, B] x, int64[B, A] i) => (y) <int64[1] one = {{1}}> {{
        t = Transpose(x)
        {step}
    }}""")
    calls = [{"x": rng.random((a, b), "f4").round(1), "i": rng.integers(-2, 2, (b, a))} for a, b in [(3, 2), (37, 21)]]
    assert assert_agrees(model, target, *calls).variants == 1
    module = fusile.parse_onnx(model).main
    assert parse_module(format_module(module, full=True)) == module

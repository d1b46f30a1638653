"""If, Loop and Scan."""

import numpy as np
import pytest

import fusile
from fusile.builder.subgraph import MAX_UNROLLED
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, parse_model

YES, NO = np.array(True), np.array(False)


def ramp(*dims):
    return np.arange(1, 1 + np.prod(dims), dtype=np.float32).reshape(dims)


def operators(model):
    return [at.op.name for at in fusile.parse_onnx(model).main]


def if_model(inputs, then, otherwise, before="", after="y = Identity(r)", **options):
    """The branches compute `t` and `e`, which become `r`."""
    return parse_model(
        f"""g ({inputs}) => (y) {{
            {before}
            r = If(c) <then_branch = a () => (t) {{ {then} }}, else_branch = b () => (e) {{ {otherwise} }}>
            {after}
        }}""",
        **options,
    )


def ints(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


def test_branches_capture_tensors_weights_and_sizes(target, rng):
    model = if_model(
        "float[n, 24] x, bool c",
        before="s = Shape(x)  h = Relu(x)",
        then="t = MatMul(h, w)",
        otherwise="e = ConstantOfShape <value = float[1] {7}> (s)",
        weights={"w": rng.standard_normal((24, 24), np.float32)},
    )
    assert_compiled_once(model, target, *({"x": ramp(n, 24), "c": c} for n in (3, 1, 0) for c in (YES, NO)))


def test_branches_may_differ_in_size(target):
    model = if_model("float[n] x, bool c", "t = Concat <axis = 0> (x, x)", "e = Neg(x)", after="y = Mul(r, r)")
    assert_compiled_once(model, target, *({"x": ramp(n), "c": c} for n in (3, 5) for c in (YES, NO)))


def merged_decoder():
    """The first step computes `keys` from `source`. Later ones get them as `cached`, and read no `source`."""
    inputs = "float[b, n, 4] source, float[b, n, 4] cached, float[b, n, 1] mask, bool c"
    return if_model(inputs, "t = Mul(cached, mask)", "keys = Neg(source)  e = Mul(keys, mask)")


def decoder_step(source, cached, mask, c):
    return {"source": ramp(*source, 4), "cached": ramp(*cached, 4) / 2, "mask": ramp(*mask, 1), "c": c}


@pytest.mark.parametrize("placeholder", [(2, 0), (2, 1), (1, 0), (0, 1)])
def test_an_input_of_the_other_branch_may_have_any_size(target, placeholder):
    real, longer = (2, 5), (3, 7)
    steps = [(real, placeholder, real, NO), (real, real, real, YES), (placeholder, longer, longer, YES)]
    assert_compiled_once(merged_decoder(), target, *(decoder_step(*step) for step in steps))


def test_a_parsed_program_takes_placeholders_too(target):
    feeds = decoder_step((2, 5), (2, 0), (2, 5), NO)
    assert_same(
        fusile.compile(fusile.parse_onnx(merged_decoder()), target).run(feeds), [-ramp(2, 5, 4) * ramp(2, 5, 1)]
    )


def test_names_are_still_a_guess_in_the_branch_that_is_taken(target):
    sizes = [((2, 5), (2, 5)), ((2, 1), (2, 5)), ((1, 1), (3, 7))]
    engine = assert_agrees(merged_decoder(), target, *(decoder_step(mask, cached, mask, YES) for cached, mask in sizes))
    with pytest.raises(fusile.FusileError, match="Mul node 't'"):
        engine.run(decoder_step((2, 5), (5, 2), (2, 5), YES))


def test_a_branch_of_size_one_broadcasts(target):
    model = if_model("float[n] x, bool c", "t = ReduceSum(x)", "e = Neg(x)", after="y = Mul(r, x)")
    assert_agrees(model, target, *({"x": ramp(n), "c": c} for n in (3, 5) for c in (YES, NO)))


def test_a_constant_condition_is_inlined():
    model = if_model("float[2] x", "t = Neg(x)", "e = MatMul(x, w)", weights={"c": YES, "w": ramp(5, 5)})
    assert operators(model) == ["parameter", "neg", "return"]


def test_branches_may_differ_in_rank(target):
    model = if_model("float[n, 3] x, bool c", "t = ReduceSum <keepdims = 0> (x)", "e = Neg(x)")
    engine = assert_agrees(model, target, *({"x": ramp(n, 3), "c": c} for n in (2, 4) for c in (YES, NO)))
    assert engine.variants == 2


SQUEEZE_IF_ONE = """
    s = Shape(x)  last = Gather(s, minus)  one_wide = Equal(last, one)
    squeezed = If(one_wide) <
        then_branch = aa () => (tt) { tt = Squeeze(x, minus) }, else_branch = bb () => (ee) { ee = Identity(x) }
    >
"""


def test_squeeze_under_a_condition_on_its_size(target):
    """PyTorch's export of `x.squeeze(-1)`."""
    model = parse_model(
        f"g (float[n, m] x) => (y) {{ {SQUEEZE_IF_ONE} y = Neg(squeezed) }}", weights=ints(minus=[-1], one=[1])
    )
    engine = assert_agrees(model, target, *({"x": ramp(n, m)} for n, m in [(2, 1), (3, 4), (5, 1), (2, 7)]))
    assert engine.variants == 2


def test_a_condition_on_sizes_leaves_the_enclosing_branch_in_place(target):
    """The pattern of silero-vad: the branch on the sample rate holds squeezes, and is valid only if they happen."""
    model = if_model(
        "float[n, m] x, bool c",
        then=f"{SQUEEZE_IF_ONE} t = Transpose <perm = [0]> (squeezed)",
        otherwise="e = ReduceSum <keepdims = 0> (x, minus)",
        weights=ints(minus=[-1], one=[1]),
    )
    calls = [(2, 1, YES), (3, 4, NO), (5, 1, YES), (2, 1, NO)]
    assert_compiled_once(model, target, *({"x": ramp(n, m), "c": c} for n, m, c in calls))


def test_an_invalid_branch_fails_only_when_taken(target):
    engine = fusile.compile(
        if_model("float[2] x, bool c", "t = Neg(x)", "e = MatMul(x, w)", weights={"w": ramp(5, 5)}), target
    )
    assert_same(engine.run({"x": ramp(2), "c": YES}), [-ramp(2)])
    with pytest.raises(fusile.FusileError, match=r"MatMul node 'e'.*2 columns"):
        engine.run({"x": ramp(2), "c": NO})


@pytest.mark.parametrize("risky", ["e = Add(x, w)", "e = Gather(x, i)"])
def test_guards_and_errors_of_an_untaken_branch_do_not_fire(target, risky):
    model = if_model("float[n] x, int64[5] i, bool c", "t = Neg(x)", risky, weights={"w": ramp(5)})
    feeds = {"x": ramp(3), "i": np.arange(5)}
    engine = assert_agrees(model, target, {**feeds, "c": YES}, {**feeds, "x": ramp(5), "c": NO})
    assert engine.variants == 1
    with pytest.raises(fusile.FusileError, match="node 'e'"):
        engine.run({**feeds, "c": NO})


def test_a_branch_that_specialization_makes_invalid_fails_only_when_taken(target):
    model = if_model("float[n] x, bool c", "t = Neg(x)", "e = Add(x, w)", weights={"w": ramp(5)})
    engine = fusile.compile(fusile.parse_onnx(model), target, shapes={"n": 3})
    assert_same(engine.run({"x": ramp(3), "c": YES}), [-ramp(3)])
    with pytest.raises(fusile.FusileError, match="cannot be broadcast"):
        engine.run({"x": ramp(3), "c": NO})


def test_an_axis_from_data_inside_a_branch(target):
    model = if_model("float[2, 3] x, int64[1] axes, bool c", "t = ReduceSum(x, axes)", "e = Neg(x)")
    assert_agrees(model, target, *({"x": ramp(2, 3), "c": c, **ints(axes=[a])} for a in (0, 1) for c in (YES, NO)))


def loop_model(inputs, body, operands="trips, go, x", rows=True, **options):
    """The body computes `next` and `row` from the count `i` and the carried `v`, and may compute `more`."""
    more = "" if "more =" in body else "more = Identity(on)"
    return parse_model(
        f"""g ({inputs}) => (y {", z" * rows}) {{
            y {", z" * rows} = Loop({operands}) <
                body = step (int64 i, bool on, v) => (bool more, next {", row" * rows}) {{ {body} {more} }}
            >
        }}""",
        **options,
    )


def test_any_trip_count_runs_in_one_variant(target):
    model = loop_model("int64 trips, bool go, float[n] x", "next = Add(v, x)  row = Neg(v)")
    calls = ({"x": ramp(n), "go": YES, **ints(trips=trips)} for n, trips in [(2, 3), (4, 1), (3, 40)])
    assert_compiled_once(model, target, *calls)


@pytest.mark.parametrize(("trips", "go"), [(0, YES), (-3, YES), (5, NO)])
def test_a_loop_without_steps(target, trips, go):
    engine = fusile.compile(loop_model("int64 trips, bool go, float[n] x", "next = Neg(v)  row = Abs(v)"), target)
    assert_same(engine.run({"x": ramp(3), "go": go, **ints(trips=trips)}), [ramp(3), ramp(0, 3)])


@pytest.mark.parametrize("limit", ["trips", '""'])
def test_a_loop_ends_on_its_condition(target, limit):
    body = "next = Add(v, v)  row = Identity(i)  total = ReduceSum <keepdims = 0> (next)  more = Less(total, most)"
    weights = {"go": YES, **ints(trips=2**63 - 1)}
    model = loop_model("float[n] x, float most", body, f"{limit}, go, x", weights=weights)
    assert_compiled_once(model, target, *({"x": ramp(2), "most": np.array(most, np.float32)} for most in (1, 1000)))


def test_a_loop_without_a_condition_input_obeys_that_of_its_body(target):
    """ONNX Script's `for ... break`."""
    body = "next = Add(v, v)  row = Neg(v)  top = ReduceMax <keepdims = 0> (next)  more = Less(top, most)"
    model = loop_model("float[n] x, float most", body, 'trips, "", x', weights=ints(trips=20))
    calls = [{"x": ramp(2), "most": np.array(most, np.float32)} for most in (10, 0, 1e9)]
    assert_compiled_once(model, target, *calls)
    last, rows = fusile.compile(model, target).run(calls[0])
    assert (last.tolist(), len(rows)) == ([8, 16], 3)


def interleaving(split):
    """What PyTorch writes for `repeat_interleave` with a count for each row."""
    return parse_model(
        f"""g (float[n, 2] x, int64[n] counts, int64[n] lengths) => (y) {{
            n = Shape(counts)  ones = ConstantOfShape <value = int64[1] {{1}}> (n)
            each_count = SplitToSequence(counts {split})  each_row = SplitToSequence(x {split})
            empty = SequenceEmpty()
            list = Loop(n, go, empty) <body = step (int64[1] at, bool on, before) => (bool more, after) {{
                count = SequenceAt(each_count, at)  row = SequenceAt(each_row, at)
                deep = Unsqueeze(row, one)  dims = Concat <axis = 0> (one, count, two)
                copies = Expand(deep, dims)  flat = Reshape(copies, rows)
                after = SequenceInsert(before, flat)  more = Identity(on)
            }}>
            y = ConcatFromSequence <axis = 0> (list)
        }}""",
        weights={"go": YES, **ints(one=[1], two=[2], rows=[-1, 2], single=1)},
    )


@pytest.mark.parametrize("split", [", ones", ", single", "", ", lengths"])
def test_a_loop_that_takes_a_shape_from_an_item_compiles_once(target, rng, split):
    engine = fusile.compile(interleaving(split), target)
    for rows in (5, MAX_UNROLLED + 44, 1):
        counts = rng.integers(0, 4, rows)
        [y] = engine.run({"x": ramp(rows, 2), "counts": counts, "lengths": np.ones(rows, np.int64)})
        assert_same(y, np.repeat(ramp(rows, 2), counts, 0))
    assert engine.variants == 1


def test_steps_are_unrolled_if_their_items_give_shapes_of_other_ranks(target):
    model = parse_model("""g (int64 trips, float[1] x, seq(int64[?]) shapes) => (y) <bool go = {1}> {
        y = Loop(trips, go, x) <body = step (int64 i, bool on, v) => (on, next) {
            dims = SequenceAt(shapes, i)  wide = Expand(v, dims)  next = ReduceSum <keepdims = 0> (wide)
        }>
    }""")
    lists = [[2, 3], [4, 1], [2, 2]], [[2, 3], [4, 1], [5], [2, 2, 2]]
    calls = ({"x": ramp(1), "shapes": [*map(np.int64, shapes)], **ints(trips=len(shapes))} for shapes in lists)
    assert_agrees(model, target, *calls)


def test_an_axis_from_data_that_all_steps_share_needs_one_body(target):
    body = "mean = ReduceMean(v, axes)  next = Sub(v, mean)"
    model = loop_model("int64 trips, float[2, 3] x, int64[1] axes", body, rows=False, weights={"go": YES})
    calls = ({"x": ramp(2, 3), **ints(trips=trips, axes=[1])} for trips in (MAX_UNROLLED + 1, 2))
    assert_compiled_once(model, target, *calls)


def test_a_counted_loop_has_a_known_length():
    model = loop_model("float[n] x", "next = Neg(v)  row = Abs(v)", weights={"go": YES, **ints(trips=4)})
    assert fusile.parse_onnx(model).outputs[1].shape.dims == (4, fusile.Dim("n"))


def test_a_carried_value_may_grow(target):
    model = loop_model("int64 trips, float[n] x", "next = Concat <axis = 0> (v, x)", rows=False, weights={"go": YES})
    assert_compiled_once(model, target, *({"x": ramp(n), **ints(trips=trips)} for n, trips in [(2, 3), (3, 0), (1, 9)]))


@pytest.mark.parametrize("start", [np.zeros((), np.float32), np.zeros(1, np.float32)])
def test_a_sum_that_starts_from_one_zero_is_not_unrolled(target, start):
    weights = {"go": YES, "zero": start}
    model = loop_model("int64 trips, float[3] x", "next = Add(v, x)  row = Neg(x)", "trips, go, zero", weights=weights)
    engine = fusile.compile(model, target)
    variants = set()
    for trips in (2 * MAX_UNROLLED, 1, 4):
        assert_same(engine.run({"x": ramp(3), **ints(trips=trips)}), [trips * ramp(3), -np.tile(ramp(3), (trips, 1))])
        variants.add(engine.variants)
    assert len(variants) == 1


def test_a_slice_at_the_count_broadcasts(target):
    body = "a = Unsqueeze(i, zero)  b = Add(a, one)  row = Slice(x, a, b)  next = Mul(v, row)"
    model = loop_model("int64 trips, float[n] x", body, weights={"go": YES, **ints(zero=[0], one=[1])})
    assert_compiled_once(model, target, *({"x": ramp(5), **ints(trips=trips)} for trips in (3, 5)))


def test_steps_that_differ_in_rank_are_unrolled(target):
    model = loop_model(
        "int64 trips, float[2] x", "next = Unsqueeze(v, zero)", rows=False, weights={"go": YES, **ints(zero=[0])}
    )
    engine = fusile.compile(model, target)
    for trips in (3, 0, 1):
        assert_same(engine.run({"x": ramp(2), **ints(trips=trips)}), [ramp(*[1] * trips, 2)])


def test_a_guess_that_fails_in_a_later_step_is_mended(target):
    body = "b = Sub(two, i)  a = Unsqueeze(b, zero)  part = Slice(x, a, end)  s = ReduceSum(part)  next = Add(v, s)"
    weights = {"go": YES, **ints(trips=5, two=2, zero=[0], end=[9])}
    assert_agrees(loop_model("float[4] x", body, rows=False, weights=weights), target, {"x": ramp(4)})


def test_rows_must_have_one_shape(target):
    model = loop_model(
        "float[2] x", "next = Concat <axis = 0> (v, x)  row = Neg(v)", weights={"go": YES, **ints(trips=3)}
    )
    with pytest.raises(fusile.FusileError, match=r"Loop node 'y'.*\[2\] and \[4\]"):
        fusile.compile(model, target).run({"x": ramp(2)})


NESTED = """g (int64 trips, float[n] x) => (y, z) <bool go = {1}, int64 two = {2}> {
    y, z = Loop(trips, go, x) <body = outer (int64 i, bool on, v) => (bool on2, next, row) {
        on2 = Identity(on)
        next = Loop(i, go, v) <body = inner (int64 j, bool on3, w) => (bool on4, w2) {
            on4 = Identity(on3)
            early = Less(j, two)
            w2 = If(early) <
                then_branch = a () => (t) { t = Concat <axis = 0> (w, x) }, else_branch = b () => (e) { e = Neg(w) }
            >
        }>
        row = ReduceSum(next)
    }>
}"""


def test_loops_and_branches_nest(target):
    assert_compiled_once(parse_model(NESTED), target, *({"x": ramp(n), **ints(trips=5)} for n in (2, 3)))


def test_control_flow_survives_the_text_form():
    program = fusile.parse_onnx(parse_model(NESTED))
    assert fusile.Program.from_text(program.to_text()) == program


def test_scan_along_other_axes_and_backwards(target):
    model = parse_model("""g (float[n] s, float[n, t] a, float[t, n] b) => (last, y, z) {
        last, y, z = Scan(s, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = step (float[n] v, float[n] p, float[n] q) => (next, r1, r2) {
                pq = Mul(p, q)  next = Add(v, pq)  r1 = Sub(next, s)  r2 = Neg(p)
            }
        >
    }""")
    calls = [{"s": ramp(n), "a": ramp(n, t), "b": ramp(t, n)} for n, t in [(2, 3), (4, 5), (3, 1)]]
    assert_compiled_once(model, target, *calls)
    empty = {"s": ramp(2), "a": ramp(2, 0), "b": ramp(0, 2)}
    assert_same(fusile.compile(model, target).run(empty), [ramp(2), ramp(2, 0), ramp(0, 2)])


def test_scan_of_opset_8_stops_at_each_length(target):
    model = parse_model(
        """g (int64[b] lengths, float[b, 1] s, float[b, t, 1] x) => (last, y) {
            last, y = Scan(lengths, s, x) <
                num_scan_inputs = 1, directions = [1],
                body = step (float[1] v, float[1] p) => (next, row) { next = Add(v, p)  row = Identity(next) }
            >
        }""",
        opset=8,
    )
    last, rows = fusile.compile(model, target).run({"s": ramp(3, 1), "x": ramp(3, 3, 1), **ints(lengths=[3, 2, 0])})
    assert last[..., 0].tolist() == [7, 11, 3]
    assert rows[..., 0].tolist() == [[4, 6, 7], [7, 11, 0], [0, 0, 0]]


def test_a_scan_with_an_axis_from_data_is_unrolled(target):
    model = parse_model("""g (float[t, 2, 2] x, int64[t, 1] axes) => (y) {
        y = Scan(x, axes) <
            num_scan_inputs = 2,
            body = step (float[2, 2] p, int64[1] a) => (row) { row = ReduceSum <keepdims = 0> (p, a) }
        >
    }""")
    [y] = fusile.compile(model, target).run({"x": ramp(2, 2, 2), **ints(axes=[[0], [1]])})
    assert y.tolist() == [[4, 6], [11, 15]]


def test_carried_values_do_not_share_memory(target):
    model = parse_model("""g (int64 trips, float[n] x) => (y, z, w) <bool go = {1}> {
        h = Neg(x)
        a, b, c = Loop(trips, go, h, h, x) <body = step (int64 i, bool on, p, q, r) => (on, q, sum, sum2) {
            sum = Add(p, q)  sum2 = Identity(sum)
        }>
        y = Exp(a)  z = Abs(b)  w = Add(c, h)
    }""")
    assert_compiled_once(model, target, *({"x": ramp(3) / 9, **ints(trips=trips)} for trips in (0, 1, 4)))

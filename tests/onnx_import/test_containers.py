"""Sequences and optionals."""

import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, parse_model


def ramp(*dims):
    return np.arange(1, 1 + np.prod(dims), dtype=np.float32).reshape(dims)


def test_sequences_of_known_length_vanish(target):
    model = parse_model("""g (float[n, 3] x) => (y, z, count)
    <int64 first = {0}, int64 last = {-1}, int64[2] cut = {1, 2}> {
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        a = SequenceAt(columns, last)
        fewer = SequenceErase(columns, first)
        more = SequenceInsert(fewer, a, first)
        mapped = SequenceMap(more, a) <body = f (p, q) => (r) { r = Mul(p, q) }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (mapped)
        halves = SplitToSequence <axis = -1> (x, cut)
        z = SequenceAt(halves, last)
        count = SequenceLength(more)
    }""")
    assert all(type(at.shape) is fusile.Shape for at in list(fusile.parse_onnx(model).main)[:-1])
    engine = fusile.compile(model, target)
    for x in (ramp(2, 3), ramp(5, 3)):
        assert_same(engine.run({"x": x}), [x[:, [2, 1, 2]] * x[:, 2:], x[:, 1:], np.array(3)])
    assert engine.variants == 1


def test_a_split_into_any_number_of_items(target):
    model = parse_model("""g (float[n, m] x, int64 size, int64 at) => (parts, y, z) {
        parts = SplitToSequence(x, size)
        y = SequenceAt(parts, at)
        rest = SequenceErase(parts, at)
        z = ConcatFromSequence <axis = 0> (rest)
    }""")
    calls = [{"x": ramp(n, 2), "size": np.array(size), "at": np.array(at)} for n, size, at in [(7, 3, -1), (4, 1, 2)]]
    engine = assert_agrees(model, target, *calls)
    assert engine.variants == 1
    with pytest.raises(fusile.FusileError, match=r"position 9 is outside a sequence of 3 items. It comes .* 'at'"):
        engine.run({**calls[0], "at": np.array(9)})
    with pytest.raises(fusile.FusileError, match="cannot be split"):
        engine.run({**calls[0], "size": np.array(0)})


APPENDING = """g (int64 trips, float[n] x) => (y) <bool go = {1}> {
    none = SequenceEmpty()
    all, last = Loop(trips, go, none, x) <
        body = step (int64 i, bool on, seq(float[n]) items, float[n] v) => (bool more, longer, next) {
            more = Identity(on)  next = Add(v, x)  longer = SequenceInsert(items, next)
        }
    >
    y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
}"""


def test_a_loop_appends_to_a_list(target):
    calls = [{"trips": np.array(trips), "x": ramp(n)} for trips, n in [(3, 2), (6, 4)]]
    engine = assert_agrees(parse_model(APPENDING), target, *calls)
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == ["SequenceEmpty node 'none'", "ConcatFromSequence node 'y'"]
    with pytest.raises(fusile.FusileError, match="no items"):
        engine.run({"trips": np.array(0), "x": ramp(2)})


def test_items_have_sizes_of_their_own(target):
    model = parse_model("""g (seq(float[n, 2]) xs, float[2] b) => (ys) {
        ys = SequenceMap(xs, b) <body = f (float[n, 2] p, float[2] q) => (float[n, 2] r) { r = Add(p, q) }>
    }""")
    calls = [{"xs": xs, "b": ramp(2)} for xs in ([ramp(3, 2), ramp(1, 2)], [ramp(4, 2)] * 3)]
    assert_compiled_once(model, target, *calls)
    assert fusile.compile(model, target).run({"xs": [], "b": ramp(2)}) == [[]]


def test_items_may_differ_in_rank(target):
    model = parse_model("""g (seq(float[]) xs, int64 at) => (y, ys) {
        item = SequenceAt(xs, at)
        y = Neg(item)
        ys = SequenceMap(xs) <body = f (p) => (r) { r = Neg(p) }>
    }""")
    engine, xs = fusile.compile(model, target), [ramp(2), ramp(2, 3), ramp()]
    for at in range(3):
        y, ys = engine.run({"xs": xs, "at": at})
        assert_same([y, ys], [np.asarray(-xs[at]), [np.asarray(-x) for x in xs]])


def test_results_share_no_memory_with_the_inputs(target):
    model = parse_model("""g (seq(float[2]) xs, float[2] x, int64 at) => (ys, y) {
        ys = SequenceInsert(xs, x)  item = SequenceAt(xs, at)  y = Neg(item)
    }""")
    item, x = ramp(2), ramp(2)
    ys, _ = fusile.compile(model, target).run({"xs": [item], "x": x, "at": 0})
    assert not any(np.shares_memory(result, given) for result in ys for given in (item, x))
    assert item.tolist() == [1, 2]


def test_an_optional_input(target):
    model = parse_model("""g (optional(float[n]) bias, float[n] x) => (y) {
        given = OptionalHasElement(bias)
        y = If(given) <
            then_branch = a () => (t) { b = OptionalGetElement(bias)  t = Add(x, b) },
            else_branch = b () => (e) { e = Identity(x) }
        >
    }""")
    engine = fusile.compile(model, target)
    assert_same(engine.run({"x": ramp(3), "bias": ramp(3)}), [2 * ramp(3)])
    assert_same(engine.run({"x": ramp(2)}), [ramp(2)])
    assert engine.variants == 1
    assert_same(engine.run({"x": ramp(3), "bias": ramp(1)}), [ramp(3) + 1])


def test_an_optional_output(target):
    model = parse_model("""g (bool c, float[n] x) => (y) {
        y = If(c) <
            then_branch = a () => (t) { t = Optional(x) },
            else_branch = b () => (e) { e = Optional <type = float[]> () }
        >
    }""")
    engine = fusile.compile(model, target)
    assert_same(engine.run({"c": True, "x": ramp(2)}), [ramp(2)])
    assert engine.run({"c": False, "x": ramp(2)}) == [None]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Shape(xs)", "takes tensors, not SequenceShape"),
        ("y = SequenceLength(x)", "takes a sequence"),
        ("y = SequenceInsert(xs, i)", "different types"),
        ("y = SequenceAt(xs, x)", "position is an integer"),
    ],
)
def test_misuse(nodes, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(parse_model(f"g (seq(float[2]) xs, float[1] x, int64[2] i) => (y) {{ {nodes} }}"))


@pytest.mark.parametrize("text", [APPENDING, "g (float[n] x, float y) => (z) { z = SequenceConstruct(x, y) }"])
def test_containers_survive_the_text_form(text):
    program = fusile.parse_onnx(parse_model(text))
    assert fusile.Program.from_text(program.to_text()) == program

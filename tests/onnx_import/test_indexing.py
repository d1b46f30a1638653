"""Slicing, reshaping and padding: the operators that become views and joins."""

import itertools

import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_compiled_once, assert_same, node_model, parse_model

LARGEST = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def counting(*dims):
    return np.arange(1, np.prod(dims) + 1, dtype=np.float32).reshape(dims)


def assert_general(kind, target, shapes, weights=None, **options):
    calls = [{"x": counting(*dims)} for dims in shapes]
    assert_compiled_once(node_model(kind, calls[0], weights, **options), target, *calls)


def slice_by_spec(x, start, end, step):
    """Unlike NumPy, ONNX holds a backward slice's start inside the axis."""
    return x[max(start, -len(x)) if step < 0 else start : end : step]


@pytest.mark.parametrize("step", [1, 2, -1, -3, LARGEST])
def test_slices_of_every_length_follow_the_spec(step):
    edges = [-LARGEST - 1, -4, -2, -1, 0, 1, 2, 4, LARGEST]
    for start, end in itertools.product(edges, edges):
        bounds = {"start": ints(start), "end": ints(end), "axes": ints(0), "step": ints(step)}
        engine = fusile.compile(node_model("Slice", {"x": counting(2)}, bounds), "ref")
        for x in map(counting, (6, 3, 1, 0)):
            assert_same(engine.run({"x": x}), [slice_by_spec(x, start, end, step)])


@pytest.mark.parametrize("offset", ["Sub(n, four)", "Sub(four, n)", "Sub(one, rest)", "Sub(rest, one)"])
def test_an_index_whose_sign_varies_needs_no_variant(target, offset):
    model = parse_model(f"""g (float[N] x) => (y, z)
    <int64[1] one = {{1}}, int64[1] four = {{4}}, int64[1] end = {{99}}> {{
        n = Shape(x)
        rest = Mod(n, four)
        start = {offset}
        y = Slice(x, start, end)
        z = Slice(x, four, start)
    }}""")
    assert assert_agrees(model, target, *({"x": counting(n)} for n in range(10))).variants == 1


def test_a_slice_that_is_empty_at_most_sizes_keeps_its_layout(target):
    assert_general("Slice", target, [(5, 6), (3, 5), (2, 9)], {"start": ints(-4), "end": ints(4), "axes": ints(1)})


def test_bounds_that_are_inputs_may_have_any_sign(target):
    model = parse_model("g (float[N] x, int64[1] start, int64[1] end) => (y) { y = Slice(x, start, end) }")
    calls = [
        {"x": counting(9), "start": ints(-a), "end": ints(b)} for a, b in [(5, -2), (7, 8), (LARGEST, -3), (-1, 4)]
    ]
    engine = assert_agrees(model, target, *calls[:1])
    compiled = engine.variants
    for feeds in calls:
        assert_same(engine.run(feeds), [feeds["x"][feeds["start"][0] : feeds["end"][0]]])
    assert engine.variants == compiled


def test_one_row_at_a_computed_place_broadcasts(target):
    model = parse_model("""g (float[N, 3] x, int64[1] i) => (y) <int64[1] one = {1}> {
        next = Add(i, one)
        row = Slice(x, i, next)
        y = Mul(x, row)
    }""")
    assert assert_agrees(model, target, *({"x": counting(4, 3), "i": ints(i)} for i in range(4))).variants == 1


@pytest.mark.parametrize("index", [np.int64(-1), ints(2), ints(-3).reshape(1, 1)])
def test_gather_of_one_index_is_checked(target, index):
    model = node_model("Gather", {"x": counting(4, 2)}, {"i": index})
    engine = assert_agrees(model, target, {"x": counting(4, 2)}, {"x": counting(3, 2)})
    with pytest.raises(fusile.FusileError, match=f"index {index.item()} is outside axis 0"):
        engine.run({"x": counting(0, 2)})


@pytest.mark.parametrize(
    ("dims", "shape", "allowzero", "expected"),
    [
        ((0, 2, 3), (0, -1), 0, (0, 6)),
        ((2, 0, 3), (-1, 3), 0, (0, 3)),
        ((2, 0, 3), (0, 5, 7), 1, (0, 5, 7)),
        ((2, 4, 3), (0, 0, -1, 1), 0, (2, 4, 3, 1)),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_reshape_with_zeros(dims, shape, allowzero, expected, symbolic):
    feeds = {"x": counting(*dims)}
    model = node_model("Reshape", feeds, {"shape": ints(*shape)}, allowzero=allowzero, symbolic=symbolic)
    assert fusile.compile(model, "ref").run(feeds)[0].shape == expected


def test_squeeze_and_expand_follow_sizes_that_turn_out_to_be_one(target):
    model = parse_model("""g (float[A, B] x, float[C] like) => (y, z) {
        y = Squeeze(x)
        shape = Shape(like)
        z = Expand(x, shape)
    }""")
    sizes = [(2, 3, 3), (2, 1, 4), (1, 3, 1), (0, 1, 0)]
    assert_agrees(model, target, *({"x": counting(a, b), "like": counting(c)} for a, b, c in sizes))


@pytest.mark.parametrize(
    ("shapes", "weights", "options"),
    [
        ([(2, 6), (3, 9), (0, 3)], {}, {"opset": 7}),
        ([(2, 6), (3, 6)], {}, {"opset": 11, "split": [1, 0, 5]}),
        ([(2, 6), (0, 6)], {"split": ints(4, 2, 0)}, {"opset": 13}),
        ([(2, 7), (3, 9), (2, 5)], {}, {"opset": 18, "num_outputs": 3}),
    ],
)
def test_split(target, shapes, weights, options):
    assert_general("Split", target, shapes, weights, outputs=3, axis=1, **options)


def test_tile(target):
    assert_general("Tile", target, [(2, 3, 2), (1, 5, 3), (0, 1, 2)], {"repeats": ints(2, 1, 3)})
    assert_general("Tile", target, [(2, 3)], {"repeats": ints(2, 0)})


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space(target, mode):
    assert_general("DepthToSpace", target, [(2, 8, 3, 2), (1, 12, 1, 5)], blocksize=2, mode=mode)


def test_space_to_depth(target):
    assert_general("SpaceToDepth", target, [(2, 2, 6, 3), (1, 3, 3, 9)], blocksize=3, opset=7)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_crop_and_may_exceed_the_axis(target, mode):
    engine = fusile.compile(node_model("Pad", {"x": counting(2, 2)}, {"pads": ints(-1, 5, 2, 7)}, mode=mode), target)
    for x in (counting(4, 9), counting(3, 2), counting(2, 1)):
        assert_same(engine.run({"x": x}), [np.pad(x[1:], [(0, 2), (5, 7)], mode)])
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []


def test_pad_before_opset_11(target):
    assert_general("Pad", target, [(2, 3), (4, 1)], pads=[1, 0, -1, 2], value=1.5, opset=7)


def test_pads_whose_sign_varies_need_no_variant(target):
    model = parse_model("""g (float[N] x) => (y) <int64[1] four = {4}, int64[1] two = {2}> {
        n = Shape(x)
        before = Sub(n, four)
        after = Sub(two, before)
        pads = Concat<axis=0>(before, after)
        y = Pad(x, pads)
    }""")
    engine = fusile.compile(model, target)
    for n in range(10):
        wide = np.pad(counting(n), 20)
        assert_same(engine.run({"x": counting(n)}), [wide[24 - n : 26]])
    assert engine.variants == 1


def test_center_crop_pad_crops_or_pads_by_the_size(target):
    assert_general("CenterCropPad", target, [(7, 2), (4, 5), (1, 8)], {"shape": ints(4, 5)})


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(target, upper):
    assert_general("Trilu", target, [(2, 3, 4), (1, 5, 1), (2, 0, 3)], {"k": np.int64(-1)}, upper=upper)


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(target, opset, last):
    feeds = {"x": np.float32([1.9, 3, -1])}
    model = node_model("OneHot", feeds, {"depth": np.float32(3), "values": ints(0, 1)}, opset=opset)
    assert_same(fusile.compile(model, target).run(feeds), [ints([0, 1, 0], [0, 0, 0], last)])


@pytest.mark.parametrize(
    ("kind", "weights", "options", "complaint"),
    [
        ("Slice", {"a": ints(0), "b": ints(1), "axes": ints(0), "steps": ints(0)}, {}, "step cannot be 0"),
        ("Slice", {"a": ints(0, 0), "b": ints(1)}, {}, "one start, end and step"),
        ("Squeeze", {"axes": ints(1)}, {}, "axis 1 has size 3, not 1"),
        ("Reshape", {"shape": ints(-2, -3)}, {}, "size cannot be -2"),
        ("Expand", {"shape": ints(2, 4)}, {}, "cannot be broadcast"),
        ("Split", {"split": ints(1, 2)}, {"outputs": 2}, "add up to 3, but axis 0 has size 2"),
        ("Split", {}, {"outputs": 2, "axis": 1, "opset": 13}, "axis 1 has size 3"),
        ("Tile", {"repeats": ints(1, -1)}, {}, "size cannot be -1"),
        ("Pad", {"pads": ints(1, 1)}, {}, "need 4 pads"),
        ("Pad", {"pads": ints(-2, 0, -1, 0)}, {}, "cuts 3 of the 2 elements on axis 0"),
        ("Pad", {"pads": ints(0, 0, 0, 0)}, {"mode": "mirror"}, "not 'mirror'"),
        ("DepthToSpace", {}, {"blocksize": 2}, "rank 4"),
    ],
)
def test_mistakes_are_named(kind, weights, options, complaint):
    feeds = {"x": counting(2, 3)}
    with pytest.raises(fusile.FusileError, match=complaint):
        fusile.compile(node_model(kind, feeds, weights, **options), "ref").run(feeds)


def test_a_concat_of_hundreds_of_parts(target):
    names = [f"w{at}" if at % 50 else "x" for at in range(300)]
    weights = {name: np.full((2, at % 3), at, np.float32) for at, name in enumerate(names) if name != "x"}
    feeds = {"x": np.float32([[-1, -2], [-3, -4]])}
    assert_agrees(node_model("Concat", feeds, weights, inputs=names, axis=-1), target, feeds)

"""Models and inputs as they really are."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import fusile
from tests.oracle import assert_same, parse_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0000\nsize 123456\n"
PAIR = "g (float[n] a, float[n] b) => (y) { y = Concat <axis = 0> (a, b) }"


def ramp(*dims):
    return np.arange(1, 1 + np.prod(dims), dtype=np.float32).reshape(dims)


@pytest.mark.parametrize("spelling", [{"dim_value": -1}, {"dim_param": "?"}, {"dim_param": "-1"}, {}])
def test_unknown_dimensions_are_independent(target, spelling):
    model = parse_model(PAIR)
    for declared in model.graph.input:
        declared.type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**spelling))
    engine = fusile.compile(model, target)
    assert engine.run({"a": [1], "b": [2, 3]})[0].tolist() == [1, 2, 3]
    assert engine.variants == 1


def test_one_name_for_two_sizes(target):
    engine = fusile.compile(parse_model(PAIR), target)
    for a, b in [(2, 2), (2, 3), (5, 1), (4, 4)]:
        assert_same(engine.run({"a": ramp(a), "b": ramp(b)}), [np.concatenate([ramp(a), ramp(b)])])
    assert engine.variants == 2


def test_declared_shapes_of_results_may_be_wrong(target):
    model = parse_model("g (float[n, 3] x) => (int64[7] y) <float[9] h> { h = Neg(x)  y = Abs(h) }")
    assert_same(fusile.compile(model, target).run({"x": ramp(2, 3)}), [ramp(2, 3)])


def test_an_input_without_a_shape_takes_any_rank(target):
    engine = fusile.compile(parse_model("g (float[] x) => (y) { y = Neg(x) }"), target)
    for x in (ramp(2), ramp(2, 3), ramp(5), ramp(4, 2)):
        assert_same(engine.run({"x": x}), [-x])
    assert engine.variants == 2


def test_weights_in_constant_nodes_and_inside_branches(target):
    model = parse_model("""g (float[2] x, bool c) => (y) {
        k = Constant <value = float[2] {10, 20}> ()
        y = If(c) <
            then_branch = a () => (t) <float[2] w = {1, 2}> { t = Sum(x, w, k) },
            else_branch = b () => (w) <float[2] w = {3, 4}> {}
        >
    }""")
    engine = fusile.compile(model, target)
    assert [engine.run({"x": [0, 0], "c": c})[0].tolist() for c in (True, False)] == [[11, 22], [3, 4]]


def test_initializers_listed_as_inputs_are_weights(target):
    engine = fusile.compile(parse_model(PAIR, weights={"a": ramp(1)}), target)
    assert [name for name, _ in engine.inputs] == ["b"]
    assert engine.run({"b": [5]})[0].tolist() == [1, 5]


def test_sparse_initializers(target):
    model = parse_model("g (float[2, 2] x) => (y) { y = Add(x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(ramp(2), "w"),
        onnx.numpy_helper.from_array(np.int64([[0, 1], [1, 0]])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 2]))
    assert fusile.compile(model, target).run({"x": [[0, 0], [0, 0]]})[0].tolist() == [[0, 1], [2, 0]]


def test_unsorted_nodes(target):
    model = parse_model("""g (float[2] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (t) { t = Neg(u)  u = Add(late, x) }, else_branch = b () => (x) {}>
        late = Abs(x)
    }""")
    assert_same(fusile.compile(model, target).run({"x": ramp(2), "c": True}), [-2 * ramp(2)])


def test_of_repeated_opset_imports_the_newest_counts(target):
    model = parse_model("g (float[1, 2, 2] x) => (y) { y = Softmax(x) }", opset=13)
    model.opset_import.extend([onnx.helper.make_opsetid("ai.onnx", 11), onnx.helper.make_opsetid("", 9)])
    assert_same(fusile.compile(model, target).run({"x": 0 * ramp(1, 2, 2)}), [np.full((1, 2, 2), 0.5, np.float32)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("h = Add(x, y)  y = Neg(h)", "cycle"),
        ("y = Add(x, ghost)", "Add node 'y'.*'ghost'"),
        ("h = Neg(x)", "'y'"),
        ("h = Frobnicate(x)  y = Twiddle(h)", "lacks: Frobnicate, Twiddle"),
        ("y = Neg(x)  y = Abs(x)", "'y' is given twice"),
    ],
)
def test_broken_graphs(nodes, message):
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(parse_model(f"g (float[2] x) => (y) {{ {nodes} }}"))


@pytest.mark.parametrize("fields", [{"raw_data": bytes(7)}, {"raw_data": bytes(4)}, {"float_data": [1]}, {}])
def test_short_weights(fields):
    model = parse_model(PAIR)
    model.graph.initializer.add(name="a", data_type=onnx.TensorProto.FLOAT, dims=[2], **fields)
    with pytest.raises(fusile.FusileError, match=r"tensor 'a' does not fit its shape \[2\]"):
        fusile.parse_onnx(model)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (LFS_POINTER, "Git LFS"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not an ONNX file"),
        (parse_model(PAIR).SerializeToString()[:30], "truncated"),
        (None, "Cannot read"),
    ],
)
def test_files_that_hold_no_model(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(tmp_path / "model.onnx")


def save_lookup(path, dims=(4,), data_type=onnx.TensorProto.FLOAT, **entries):
    """A model that gathers from an external table."""
    model = parse_model("g (int64[n] i) => (y) { rows = Gather(table, i)  y = Cast <to = 1> (rows) }")
    table = model.graph.initializer.add(name="table", data_type=data_type, dims=dims, data_location="EXTERNAL")
    for key, value in {"location": "weights", **entries}.items():
        table.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_behind_the_links_of_a_hugging_face_cache(target, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_lookup(blobs / "1a")
    ramp(4).tofile(blobs / "2b")
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "weights").symlink_to("../../blobs/2b")
    assert fusile.compile(snapshot / "model.onnx", target).run({"i": [3, 0]})[0].tolist() == [4, 1]


@pytest.mark.parametrize(
    ("data_type", "data"),
    [
        (onnx.TensorProto.FLOAT, ramp(4).tobytes()),
        (onnx.TensorProto.BFLOAT16, ramp(4).astype(ml_dtypes.bfloat16).tobytes()),
        (onnx.TensorProto.INT4, b"\x21\x43"),
    ],
    ids=["float32", "bfloat16", "int4"],
)
def test_external_data_at_an_odd_offset_and_without_a_length(target, tmp_path, data_type, data):
    (tmp_path / "weights").write_bytes(b"abc" + data + b"the next tensor")
    path = save_lookup(tmp_path / "model.onnx", data_type=data_type, offset=3)
    assert fusile.compile(path, target).run({"i": [3, 0]})[0].tolist() == [4, 1]


def test_a_model_over_two_gigabytes(target, tmp_path):
    rows, width = 600_000, 1024
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.seek(4 * width * (rows - 1))
        sparse.write(ramp(width).tobytes())
    engine = fusile.compile(save_lookup(tmp_path / "model.onnx", (rows, width)), target)
    assert_same(engine.run({"i": [-1, 5]}), [np.stack([ramp(width), 0 * ramp(width)])])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "{root}/weights"}, "outside the model's folder"),
        ({"location": "../weights"}, "outside the model's folder"),
        ({"location": "..\\weights"}, "outside the model's folder"),
        ({"location": "absent"}, "cannot be read"),
        ({"location": ""}, "cannot be read"),
        ({"location": "pointer"}, "Git LFS"),
        ({"offset": 17}, "that file has 16 bytes"),
        ({"offset": -4}, "that file has 16 bytes"),
        ({"offset": 8, "length": 16}, "that file has 16 bytes"),
        ({"length": 12}, "does not fit its shape"),
        ({"offset": "soon"}, "'table'"),
    ],
)
def test_refused_external_data(tmp_path, entries, message):
    (folder := tmp_path / "model").mkdir()
    (folder / "pointer").write_bytes(LFS_POINTER)
    for place in (tmp_path, folder):
        ramp(4).tofile(place / "weights")
    entries = {key: str(value).format(root=tmp_path) for key, value in entries.items()}
    with pytest.raises(fusile.FusileError, match=message):
        fusile.parse_onnx(save_lookup(folder / "model.onnx", **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(fusile.FusileError, match="pass the model's path"):
        fusile.parse_onnx(save_lookup(tmp_path / "model.onnx").read_bytes())


def test_inputs_in_any_form(target):
    engine = fusile.compile(parse_model("g (float[n, m] x) => (y) { y = Neg(x) }"), target)
    x = ramp(4, 6)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(4, 6)  # and read-only
    views = [x.T, x[::-1, ::2], np.broadcast_to(x[0], (3, 6)), unaligned]
    for given in [*views, x.astype(">f4"), x.tolist(), [[1, 2]], [[]]]:
        assert_same(engine.run({"x": given}), [-np.array(given, np.float32)])
    assert engine.variants == 1
    for given, message in [([[1], [2, 3]], "not an array"), (x.astype(float), "float64"), (x[0], r"shape \[6\]")]:
        with pytest.raises(fusile.FusileError, match=message):
            engine.run({"x": given})

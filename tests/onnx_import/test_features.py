"""The operators of `ai.onnx.ml` on features and maps, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fusile
from fusile import cli
from fusile.compat import onnxruntime as drop_in
from tests.oracle import assert_agrees, assert_same, node_model, run_onnxruntime

FLOATS = np.float32([[1, -2, 0], [0, 0, 0], [-4, -0.5, -1], [7, 2, 300]])
INTEGERS = FLOATS.astype(np.int64)
GAPS = np.where(FLOATS == 0, np.nan, FLOATS)
WORDS = np.array([["oak", "", "élan"], ["yew", "oak", "ash"]], object)
MANY = list(range(400, -100, -2))

CASES = [
    ("Scaler", INTEGERS, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
    ("Scaler", FLOATS.astype(np.float64), {"offset": [1.0], "scale": [3.0]}),
    *(("Normalizer", FLOATS, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", FLOATS, {"threshold": 1.0}),
    ("Imputer", GAPS, {"imputed_value_floats": [5.0, 6.0, 7.0], "replaced_value_float": np.nan}),
    ("Imputer", INTEGERS, {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
    ("FeatureVectorizer", FLOATS, {"inputdimensions": [2]}),
    ("FeatureVectorizer", INTEGERS, {"inputdimensions": [5]}),
    ("OneHotEncoder", FLOATS, {"cats_int64s": [7, 0, -2]}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["ash", "oak"]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["ash", "oak"], "cats_int64s": [5, 3], "default_int64": 8}),
    ("CategoryMapper", INTEGERS, {"cats_strings": ["ash", "oak"], "cats_int64s": [7, 0], "default_string": "?"}),
    ("LabelEncoder", INTEGERS, {"keys_int64s": MANY, "values_floats": [key / 4 for key in MANY]}),
    ("LabelEncoder", GAPS, {"keys_floats": [np.nan, -0.5], "values_int64s": [3, 4]}),
    ("LabelEncoder", WORDS, {"keys_strings": ["élan", ""], "values_strings": ["x", "y"]}),
    ("LinearRegressor", FLOATS, {"coefficients": [1.0, 2, 3, 4, 5, 6], "intercepts": [1.0, -1.0], "targets": 2}),
    ("ZipMap", FLOATS, {"classlabels_strings": ["oak", "", "élan"]}),
    ("ZipMap", FLOATS, {"classlabels_int64s": [5, -1, 2]}),
]


def ml_model(kind, x, **attributes):
    model = node_model(kind, {"x": x}, domain="ai.onnx.ml", opset=4, **attributes)
    return onnx.shape_inference.infer_shapes(model)


def map_model(node, declared):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> g ({declared} x) => (y) {{ {node} }}'
    )


@pytest.mark.parametrize(("kind", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_operators(target, kind, x, attributes):
    assert_agrees(ml_model(kind, x, **attributes), target, {"x": x})


def test_an_unknown_category_is_named(target):
    engine = fusile.compile(ml_model("OneHotEncoder", INTEGERS, cats_int64s=[1, -2, 0], zeros=0), target)
    assert_same(engine.run({"x": INTEGERS[:1]}), [np.eye(3, dtype=np.float32)[None]])
    with pytest.raises(fusile.FusileError, match="-4 is not one of its 3 categories"):
        engine.run({"x": INTEGERS})


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("CastMap", np.float32([[-1, 2.5]])),
        ('CastMap<map_form = "SPARSE", max_map = 4, cast_to = "TO_INT64">', np.int64([[0, -1, 0, 2]])),
        ("DictVectorizer<int64_vocabulary = [3, 9, 1]>", np.float32([[2.5, 0, -1]])),
    ],
)
def test_maps_as_inputs(target, node, expected):
    engine = fusile.compile(map_model(f"y = ai.onnx.ml.{node}(x)", "map(int64, float)"), target)
    assert_same(engine.run({"x": {3: 2.5, 1: -1}}), [expected])
    for wrong in ([1.0], {"one": 1.0}, {1: [1.0, 2.0]}):
        with pytest.raises(fusile.FusileError, match="Input 'x'"):
            engine.run({"x": wrong})


ROUND_TRIP = """
    row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 1]>(x)
    y = ai.onnx.ml.ZipMap<classlabels_strings = ["oak", "élan"]>(row)"""


def test_maps_are_saved_and_described(tmp_path):
    model, feeds = map_model(ROUND_TRIP, "map(int64, float)"), {"x": {3: 2.5}}
    fusile.compile(model).save(tmp_path / "saved.fusile")
    assert fusile.load(tmp_path / "saved.fusile").run(feeds) == run_onnxruntime(model, feeds)
    assert [each.type for each in drop_in.InferenceSession(model.SerializeToString()).get_inputs()] == [
        "map(int64,tensor(float))"
    ]


def test_maps_in_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(map_model(ROUND_TRIP, "map(int64, float)"), "model.onnx")
    (tmp_path / "in.json").write_text('{"x": {"3": 2.5, "1": "NaN"}}')
    for arguments in ([], ["-o", "out.pb"], ["-o", "out.json"]):
        result = CliRunner().invoke(cli.main, ["run", "model.onnx", "-i", "in.json", *arguments])
        assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "out.json").read_text("utf-8")) == {"y": [{"oak": 2.5, "élan": "NaN"}]}
    [written] = onnx.SequenceProto.FromString((tmp_path / "out.pb").read_bytes()).map_values
    assert written.string_keys == [b"oak", "élan".encode()]

"""The files that the commands read and write, in the formats in which users have them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from fusile.cli import main
from fusile.ir.inputs import TensorInfo
from fusile.ir.shape import Shape
from fusile.tools.result_files import Writer
from fusile.tools.tensor_files import Reader
from tests.oracle import assert_same, parse_model

A, B = np.float32([[1, 2], [3, 4]]), np.float32([0, 8])
QUOTIENT = [["Infinity", 0.25], ["Infinity", 0.5]]


def save_data_set(folder, role, values, names=("", "")):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (value, name) in enumerate(zip(values, names, strict=False)):
        onnx.save_tensor(numpy_helper.from_array(value, name), f"{folder}/{role}_{number}.pb")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[n, 2] a, float[2] b) => (float[n, 2] q, float[n, 2] d) { q = Div(a, b)  d = Sub(a, b) }"
    onnx.save(parse_model(text), "two.onnx")
    onnx.save(parse_model("g (float[n, 2] a) => (y) { y = MatMul(a, w) }", weights={"w": A}), "one.onnx")
    save_data_set("case/test_data_set_0", "input", [A, B])
    save_data_set("swapped", "input", [B, A], ["b", "a"])
    Path("both.json").write_text('{"a": [[1, 2], [3, 4]], "b": [0, 8]}', "utf-8-sig")
    Path("b.JSON").write_text("[0, 8e0]", "utf-16")


def fusile(line, exit_code=0):
    target = [] if line.startswith("inspect") else ["--target", "ref"]
    result = CliRunner().invoke(main, [*line.split(), *target], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.mark.parametrize(
    "inputs",
    [
        "case/test_data_set_0",
        "swapped",
        "swapped/input_0.pb -i swapped/input_1.pb",
        "both.json",
        "a=case/test_data_set_0/input_0.pb -i b=b.JSON",
    ],
)
def test_inputs_find_their_places(inputs):
    report = fusile(f"run two.onnx -i {inputs} --json --values")
    assert [output["values"] for output in report["outputs"]] == [QUOTIENT, (A - B).tolist()]


def test_outputs_are_in_the_format_that_the_suffix_names():
    for name in ("y.json", "y.pb", "y.npy", "y.npz", "plain", "folder/"):
        fusile(f"run one.onnx -i a=swapped/input_1.pb -o {name}")
    assert json.loads(Path("y.json").read_text()) == {"y": (A @ A).tolist()}
    tensors = [numpy_helper.to_array(onnx.load_tensor(name)) for name in ("y.pb", "folder/output_0.pb")]
    assert_same([*tensors, np.load("y.npy"), np.load("y.npz")["y"], np.load("plain")["y"]], [A @ A] * 5)
    assert fusile("verify one.onnx -i folder --json")["against"] == "folder"


@pytest.mark.parametrize("file", ["x.json", "x.pb", "x.npz", "x/"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16, "int64", "uint8", bool, object])
def test_what_is_written_reads_back(file, dtype, rng):
    for dims in [(), (2, 3), (2, 0, 4), (0,)]:
        drawn = (
            rng.choice([0.1, 3, np.nan, np.inf, -np.inf], dims) if "float" in str(dtype) else rng.integers(0, 9, dims)
        )
        value = np.asarray(drawn).astype(str if dtype is object else dtype).astype(dtype)
        tensor = TensorInfo("x", Shape.of(value))
        Writer(file, 1).write([], [(tensor, value)])
        assert_same(Reader("output", [tensor]).sample(Path(file))["x"], value, 0)


@pytest.mark.parametrize("file", ["y.json", "y/"])
@pytest.mark.parametrize(("optional", "expected"), [("null", None), ("[5]", [5])])
def test_sequences_and_optionals(file, optional, expected):
    declared = "seq(float[n]) {}, optional(int32[1]) {}"
    text = f"g ({declared.format('s', 'o')}) => ({declared.format('t', 'p')}) {{ t = Identity(s)  p = Identity(o) }}"
    onnx.save(parse_model(text), "held.onnx")
    Path("x.json").write_text(f'{{"s": [[1], [2, 3]], "o": {optional}}}')
    report = fusile(f"run held.onnx -i x.json -o {file} --values --json")
    assert [output["values"] for output in report["outputs"]] == [[[1], [2, 3]], expected]
    assert fusile(f"verify held.onnx -i {'y' if file == 'y/' else 'x.json'} --against {file} --json")["agrees"]


def test_verify_compares_with_a_data_sets_outputs():
    assert fusile("verify two.onnx -i swapped --json")["against"] == "ref"
    save_data_set("swapped", "output", [np.float32(QUOTIENT), A + B])
    report = fusile("verify two.onnx -i swapped --json", exit_code=1)
    assert [(output["name"], output["agrees"]) for output in report["outputs"]] == [("q", True), ("d", False)]
    assert fusile("verify two.onnx -i swapped --against ref --json")["agrees"]
    assert fusile("verify two.onnx -i swapped -i b=b.JSON --json")["against"] == "ref"


def test_quantize_takes_data_sets_and_json():
    for number in range(3):
        save_data_set(f"zoo/test_data_set_{number}", "input", [A + number])
    Path("rows.json").write_text(json.dumps([{"a": [[1, 2]]}, {"a": [[3, 4], [5, 6]]}]))
    assert fusile("quantize one.onnx -c zoo -c zoo/test_data_set_1 -c rows.json --json")["samples"] == 3 + 1 + 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [[1, 2], [3]]}', "rows of different lengths"),
        ('{"a": [[1, null]]}', "holds null"),
        ('{"a": [["1", "2"]]}', 'holds "1", which is not a value of f32'),
        ('{"a": [[1, 2]], "a": [[3, 4]]}', "gives 'a' twice"),
        ('{"c": 1}', "'c' in 'x.json' is not one of the inputs"),
        ('[{"a": [[1, 2]]}, {"a": [[3, 4]]}]', "holds 2 samples"),
        ("[[1, 2],]", "not valid JSON"),
    ],
)
def test_bad_json_is_named(text, message):
    Path("x.json").write_text(text)
    assert message in fusile("run one.onnx -i x.json", exit_code=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run two.onnx -o y.csv", "cannot be written as .csv"),
        ("run two.onnx -o y.pb", "has 2 outputs"),
        ("quantize one.onnx --mode fp16 -o q.onnx", "not a .onnx file. End its name in .fusile"),
        ("compile one.onnx -o one.onnx", "not a .onnx file"),
        ("compile one.onnx -o one.json", "not a .json file"),
        ("explain one.onnx --html page.png", "not a .png file"),
        ("run two.onnx -i case", "such as 'case/test_data_set_0'"),
        ("run one.onnx -i case/test_data_set_0", "input_1.pb' is for none of the model's inputs"),
        ("run one.onnx -i short.pb", "'short.pb' is truncated"),
        ("verify two.onnx --against onnxrt", "'onnxrt' is none of them"),
        ("verify two.onnx --against both.json", "not one of the outputs"),
    ],
)
def test_a_refusal_leaves_all_files_alone(line, message):
    Path("short.pb").write_bytes(Path("swapped/input_0.pb").read_bytes()[:-3])
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert message in fusile(line, exit_code=2)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".json", ".textproto", ".pbtxt"])
def test_a_model_may_be_text(suffix):
    onnx.save(onnx.load("one.onnx"), path := Path(f"text{suffix}"))
    path.write_text(text := path.read_text(), "utf-8-sig", newline="\r\n")
    Path("a.json").write_text(str(A.tolist()))
    assert fusile(f"run {path} -i a.json --json --values")["outputs"][0]["values"] == (A @ A).tolist()
    assert "agrees" in fusile(f"verify {path} --against onnxruntime")
    path.write_text(text[: text.index("MatMul") + 2])
    assert "is not an ONNX model in the" in fusile(f"inspect {path}", exit_code=2)
    path.write_bytes(Path("one.onnx").read_bytes())
    assert "MatMul" in fusile(f"inspect {path}")


GRAPH_DEF = b'\n\x1d\n\x01x\x12\x0bPlaceholder*\x0b\n\x05dtype\x12\x020\x01"\x03\x08\x86\x01'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.tflite", b"\x1c\0\0\0TFL3" + bytes(40), "--tflite"),
        ("m.pb", GRAPH_DEF, "--graphdef"),
        ("m.pbtxt", b'node {\n  name: "x"\n  op: "Placeholder"\n}', "--graphdef"),
        ("saved_model.pb", b"\x08\x01\x12\x09\n\x07\x22\x05serve", "--saved-model"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(40), "--keras"),
    ],
)
def test_tensorflows_files_are_named_with_their_converter(name, content, message):
    Path(name).write_bytes(content)
    for model in [name, "."] if name == "saved_model.pb" else [name]:
        error = fusile(f"run {model}", exit_code=2)
        assert "TensorFlow" in error and f"tf2onnx.convert {message}" in error

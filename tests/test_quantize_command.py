import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fusile
from fusile.cli import main
from fusile.tools.verify import relative_error
from tests.networks import bert
from tests.oracle import parse_model, run_onnxruntime

MODEL, FEEDS = bert()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "bert.onnx")
    for folder in ("samples", "empty"):
        Path(folder).mkdir()
    for length in (7, 8, 9):
        np.savez(f"samples/{length}.npz", **FEEDS(2, length))
    np.savez("stacked.npz", **{name: value[:, None] for name, value in FEEDS(4, 6).items()})
    np.savez("uneven.npz", ids=np.zeros((2, 1, 5), np.int64), mask=np.ones((3, 1, 5), np.int64))


def quantize(line, exit_code=0):
    result = CliRunner().invoke(main, ["quantize", *line.split()], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.mark.parametrize("mode", ["int8", "int4-weights", "fp8", "bf16"])
def test_the_saved_engine_has_the_reported_error(mode):
    report = quantize(f"bert.onnx --mode {mode} -c samples --held-out samples/7.npz --target ref -o out.fusile --json")
    error = relative_error(fusile.load("out.fusile").run(FEEDS(2, 7)), run_onnxruntime(MODEL, FEEDS(2, 7)))
    assert error > 1e-4 and report["output_errors"] == {"y": pytest.approx(error, rel=0.01)}


def test_a_file_may_hold_several_samples():
    report = quantize("bert.onnx -c samples -c stacked.npz --percentile 99.9 --operator matmul --target ref --json")
    assert (report["samples"], report["held_out"]) == (3 + 4, False)
    assert {layer["operator"] for layer in report["layers"]} == {"matmul"}


def test_the_table_shows_what_was_widened():
    printed = quantize("bert.onnx -c samples --max-error 0.005 --target ref")
    assert "sensitivity" in printed and " fp16 " in printed and "1 held-out sample" in printed


def test_names_stay_text_and_an_overflow_is_null():
    model = parse_model("g (float[2] x) => (float[2] y) { y = MatMul(x, w) }", weights={"w": np.eye(2, dtype="f")})
    model.graph.node[0].name = "[red]\x1b[2J"
    onnx.save(model, "odd.onnx")
    np.save("large.npy", np.float32([1e6, 1]))
    assert r"[red]\x1b[2J" in quantize("odd.onnx --mode fp16")
    assert quantize("odd.onnx --mode fp16 -c large.npy --target ref --json")["output_errors"] == {"y": None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs calibration data"),
        ("-c empty", "calibration data is empty"),
        ("-c absent.npz", "Cannot read"),
        ("-c uneven.npz", "same number of samples"),
        ("--mode fp16 --target ref -o absent/out.fusile", "Cannot write"),
    ],
)
def test_mistakes_are_named(options, message):
    assert message in quantize(f"bert.onnx {options}", exit_code=2)

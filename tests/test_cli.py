import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from fusile import compile as compile_model
from fusile import passes
from fusile.cli import main
from fusile.frontends.onnx import reader
from fusile.frontends.onnx.registry import IMPORTERS
from fusile.ops import pointwise
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from fusile.targets.cpu.kernels.writing import write_kernel
from tests.networks import bert
from tests.oracle import assert_same, parse_model, run_onnxruntime

MODEL, FEEDS = bert()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "bert.onnx")
    np.savez("in.npz", **FEEDS(2, 5))
    for name, value in FEEDS(2, 5).items():
        np.save(name, value)


def fusile(line, exit_code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.mark.parametrize("inputs", ["-i in.npz", "-i ids=ids.npy --input mask=mask.npy"])
def test_run_reads_and_writes_numpy_files(inputs, target):
    assert "f32[2, 5, 24]" in fusile(f"run bert.onnx {inputs} -o out.npz --target {target}")
    fusile(f"run bert.onnx {inputs} -o out.npy --target {target}")
    assert_same([np.load("out.npz")["y"], np.load("out.npy")], run_onnxruntime(MODEL, FEEDS(2, 5)) * 2)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("", "1, 64"), ("--shape batch=3 --shape sequence=2..7", "3, 7"), ("--shape ids=2x9", "2, 9")],
)
def test_run_makes_inputs_up(shape, expected):
    report = fusile(f"run bert.onnx --json {shape}")
    assert (report["outputs"][0]["shape"], report["host_steps"]) == (f"f32[{expected}, 24]", [])


def test_perf():
    report = fusile("perf bert.onnx -i in.npz --runs 3 --json")
    assert report["runs"] == 3 and report["runs_per_second"] > 0
    assert list(report["latency_ms"].values()) == sorted(report["latency_ms"].values())
    assert 0 < report["memory"]["peak_live_bytes"] <= report["memory"]["arena_bytes"]
    [down] = [each for each in report["kernels"] if "down" in each["kernel"]["nodes"]]
    assert down["gflops"] * down["milliseconds"] * 1e6 == pytest.approx(2 * 5 * 24 * (2 * 72 + 1))
    assert down["limit_ms"] >= down["gflops"] * down["milliseconds"] / report["limits"]["gflops"] * 0.999 > 0
    text = fusile("perf bert.onnx --seconds 0")
    assert all(
        word in text
        for word in ("p50", "p99", "runs/s", "GFLOP/s", "of limit", "GB/s", "arena", "live tensors", "down sum")
    )


@pytest.mark.parametrize("oracle", ["ref", "onnxruntime"])
def test_verify_agrees(oracle):
    assert "agrees" in fusile(f"verify bert.onnx --against {oracle}")


def test_verify_finds_a_wrong_kernel(monkeypatch, request):
    monkeypatch.setitem(EMITTERS, pointwise.Erf, lambda x: x)
    write_kernel.cache_clear()
    request.addfinalizer(write_kernel.cache_clear)
    assert "DIFFERS" in fusile("verify bert.onnx", exit_code=1)
    assert fusile("verify bert.onnx --bisect --json", exit_code=1)["parts_at"] == "the kernel of MatMul node 'up'"


def test_verify_finds_a_wrong_pass(monkeypatch):
    def choose_layouts(module):
        for at in module:
            if at.op.name == "erf":
                module.substitute(at, pointwise.Tanh()(*at.inputs))

    monkeypatch.setattr(passes, "choose_layouts", choose_layouts)
    assert "Results part at the pass 'choose_layouts'" in fusile("verify bert.onnx --bisect", exit_code=1)


def test_verify_finds_a_wrong_node(monkeypatch):
    monkeypatch.setitem(IMPORTERS, ("", "Erf"), IMPORTERS["", "Tanh"])
    assert "Results part at Erf node 'curve'" in fusile("verify bert.onnx --against onnxruntime --bisect", exit_code=1)


def test_inspect():
    report = fusile("inspect bert.onnx --json")
    assert report["inputs"] == {"ids": "i64[batch, sequence]", "mask": "i64[batch, sequence]"}
    assert (report["outputs"], report["operators"]["MatMul"]) == ({"y": "f32[batch, sequence, 24]"}, 7)
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { a = Foo(x)\n y = my.Bar(a) }"), "odd.onnx")
    assert "unsupported  Foo, my.Bar" in fusile("inspect odd.onnx")


def test_explain():
    last = fusile("explain bert.onnx --json")
    assert last["after"] == "plan_memory" and "place(" in last["program"]
    assert ["up", "u", "curve", "lifted", "gated", "gelu"] in [kernel["nodes"] for kernel in last["kernels"]]
    assert "softmax(" in fusile("explain bert.onnx --after import")
    assert "softmax(" not in fusile("explain bert.onnx --after simplify")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "'absent.onnx': No such file"),
        ("inspect short.onnx", "'short.onnx' is truncated"),
        ("run bert.onnx -i ids=ids.npy", "missing input 'mask'"),
        ("run bert.onnx -i ids.npy", "Say which of the inputs"),
        ("run bert.onnx -i idz=ids.npy", "'idz' is not one of the model's inputs"),
        ("run bert.onnx -i absent.npz", "Cannot read 'absent.npz'"),
        ("run bert.onnx -i bert.onnx", "not a .npy, .npz, .pb or .json file"),
        ("perf bert.onnx -i in.npz -i ids=floats.npy", "has type float64"),
        ("verify bert.onnx -i in.npz -i ids=flat.npy", "has shape [5]"),
        ("run bert.onnx -i in.npz -i ids=large.npy", "index 99 is outside"),
        ("run bert.onnx -o absent/out.npz", "Cannot write"),
        ("run bert.onnx --shape batch", "should look like"),
        ("explain bert.onnx --after nothing", "no pass 'nothing'"),
        ("run hf://owner", "hf://OWNER/REPO/FILE"),
    ],
)
def test_an_error_is_one_line(line, message, tmp_path):
    (tmp_path / "short.onnx").write_bytes(MODEL.SerializeToString()[:5000])
    for name, value in {"floats": np.ones((2, 5)), "flat": np.ones(5, int), "large": np.full((2, 5), 99)}.items():
        np.save(name, value)
    [error] = fusile(line, exit_code=2).splitlines()
    assert message in error


def test_a_model_on_hugging_face_brings_its_external_data(monkeypatch, tmp_path):
    (remote := tmp_path / "remote" / "onnx").mkdir(parents=True)
    (tmp_path / "cache" / "onnx").mkdir(parents=True)
    onnx.save(bert().model, remote / "model.onnx", save_as_external_data=True, location="model.onnx_data")

    def download(repository, file, revision):
        assert (repository, revision) == ("owner/repo", "v2")
        return shutil.copy(tmp_path / "remote" / file, tmp_path / "cache" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "agrees" in fusile("verify hf://owner/repo@v2/onnx/model.onnx --against onnxruntime")
    shutil.rmtree(tmp_path / "cache" / "onnx")
    (tmp_path / "cache" / "onnx").mkdir()
    engine = compile_model("hf://owner/repo@v2/onnx/model.onnx", "ref")
    assert_same(engine.run(FEEDS(2, 5)), run_onnxruntime(MODEL, FEEDS(2, 5)))
    assert "Cannot download 'absent.onnx'" in fusile("run hf://owner/repo@v2/absent.onnx", exit_code=2)


def test_a_model_on_hugging_face_is_read_once(monkeypatch):
    reads, read_model = [], reader.read_model
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file, revision: file)
    monkeypatch.setattr(reader, "read_model", lambda *arguments: reads.append(1) or read_model(*arguments))
    fusile("run hf://owner/repo/bert.onnx --target ref")
    assert len(reads) == 1


def test_every_command_takes_a_saved_file(compilations):
    weights = {"w": np.linspace(-1, 1, 128, dtype=np.float32).reshape(32, 4)}
    onnx.save(parse_model("g (float[batch, 32] x) => (float[batch, 4] y) { y = MatMul(x, w) }", 21, weights), "m.onnx")
    fusile("compile m.onnx --shape batch=2 --precision bf16 --threads 1 -o m.fusile")
    expected = fusile("run m.onnx --shape batch=2 --precision bf16 --threads 1")
    compilations.clear()
    assert fusile("run m.fusile") == expected
    fusile("compile m.fusile -o again.fusile")
    assert not compilations
    assert "latency" in fusile("perf m.fusile --runs 1 --target ref")
    assert "agrees" in fusile("verify again.fusile --precision tf32")
    assert "cannot read a saved file" in fusile("verify m.fusile --against onnxruntime", exit_code=2)
    assert "lower_precision" in fusile("explain m.fusile --target ref")
    assert "f32[2, 32]" in fusile("inspect m.fusile")
    fusile("quantize m.fusile --mode int8-weights --target ref -o small.fusile")
    assert fusile("inspect small.fusile --json")["weight_bytes"] < weights["w"].nbytes / 2


def test_progress_shows_on_a_terminal_alone():
    command = [sys.executable, "-m", "fusile", "run", "bert.onnx", "--json"]
    for terminal in ("0", "1"):
        environment = {**os.environ, "TTY_COMPATIBLE": terminal, "TERM": "xterm"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert ("generating code" in done.stderr) == (terminal == "1")
        assert json.loads(done.stdout)["outputs"]

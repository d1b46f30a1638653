"""An ExportedProgram, or its .pt2 file, wherever an ONNX model is taken."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import fusile
from fusile import cli
from tests.pytorch.eager import assert_close


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 32), nn.Linear(32, 8)
        self.register_buffer("shift", torch.randn(8), persistent=False)
        self.scale = torch.randn(8)

    def forward(self, tokens, *, mask):
        hidden = self.embedding(tokens)
        hidden = nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)
        return {"tags": self.head(hidden) * self.scale + self.shift, "kept": mask.sum(1)}


@pytest.fixture(scope="module")
def module():
    return Tagger().eval()


def inputs(batch, length):
    return {"tokens": torch.randint(20, (batch, length)), "mask": torch.rand(batch, length)}


@pytest.fixture(scope="module")
def exported(module):
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=64)}
    return torch.export.export(module, (), inputs(2, 5), dynamic_shapes={"tokens": axes, "mask": axes})


@pytest.fixture(scope="module")
def file(exported, tmp_path_factory):
    torch.export.save(exported, path := tmp_path_factory.mktemp("exported") / "tagger.pt2")
    return path


def assert_computes(engine, module, given, **tolerances):
    results = engine.run({name: x.numpy() for name, x in given.items()})
    assert_close(list(map(torch.from_numpy, results)), list(module(**given).values()), **tolerances)


@pytest.mark.parametrize("kind", ["exported", "file"])
def test_one_compile_serves_all_sizes(kind, module, request):
    engine = fusile.compile(request.getfixturevalue(kind))
    for sizes in [(2, 5), (1, 1), (3, 64)]:
        assert_computes(engine, module, inputs(*sizes))
    assert (engine.variants, engine.host_steps) == (1, [])
    with pytest.raises(fusile.FusileError, match="64"):
        assert_computes(engine, module, inputs(1, 65))


def test_the_exported_program_is_left_as_it_is(exported):
    before = str(exported)
    fusile.compile(exported, "ref")
    assert str(exported) == before


def test_the_engine_keeps_the_weights_that_it_was_given():
    module, x = nn.Linear(3, 2), torch.randn(1, 3)
    engine, expected = fusile.compile(torch.export.export(module, (x,)), "ref"), module(x)
    module.bias += 1
    assert_close(torch.from_numpy(*engine.run({"input": x.numpy()})), expected)


def test_it_can_be_quantized(exported, module):
    program = fusile.quantize(exported, "int8-weights")
    assert program.report.layers
    assert_computes(fusile.compile(program), module, inputs(2, 5), atol=0.1)


def test_a_cached_or_saved_file_starts_without_pytorch(file, module, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    fusile.compile(file).save(saved := tmp_path / "tagger.fusile")
    assert_computes(fusile.load(saved), module, inputs(2, 3))
    script = "import sys, fusile; fusile.compile(sys.argv[1]), fusile.load(sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, file, saved], text=True).split()
    assert "fusile.api" in modules and not {"torch", "fusile.passes.runner"} & set(modules)


def test_an_exported_program_is_cached(exported, tmp_path, monkeypatch, compilations):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    assert fusile.compile(exported).inputs == fusile.compile(exported).inputs
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "line",
    [
        "run --shape tokens=2,3 --shape mask=2,3",
        "perf --runs 1",
        "verify",
        "inspect --schedule",
        "explain",
        "compile -o tagger.fusile",
        "quantize --mode int8-weights",
        "export -o tagger",
    ],
)
def test_commands_take_the_file(line, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli.main, [*line.split(), str(file), "--json"])
    assert result.exit_code == 0 and json.loads(result.stdout), result.output


def test_inspect_lists_the_inputs(file):
    report = json.loads(CliRunner().invoke(cli.main, ["inspect", str(file), "--json"]).stdout)
    assert list(report["inputs"]) == ["tokens", "mask"] and report["operators"]["matmul"] == 3


def test_onnxruntime_is_no_oracle_for_it(file):
    result = CliRunner().invoke(cli.main, ["verify", str(file), "--against", "onnxruntime"])
    assert result.exit_code == 2 and "cannot read a .pt2 file" in result.output


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), (b"PK no archive", "PyTorch .* can load")])
def test_a_bad_file_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "bad.pt2").write_bytes(content)
    with pytest.raises(fusile.FusileError, match=message):
        fusile.compile(tmp_path / "bad.pt2")


def test_a_program_that_changes_its_buffers_is_refused():
    with pytest.raises(fusile.FusileError, match=r"changes '\w+' in place"):
        fusile.compile(torch.export.export(nn.BatchNorm1d(3), (torch.randn(4, 3),)))


def test_a_module_is_refused_with_advice():
    with pytest.raises(fusile.FusileError, match=r"torch\.export\.export"):
        fusile.compile(nn.ReLU())


class Gamma(nn.Module):
    def forward(self, x, offset):
        return torch.lgamma(x) + offset, None, 3


def test_a_host_step_runs_but_cannot_be_saved(tmp_path):
    engine = fusile.compile(torch.export.export(Gamma(), (torch.rand(3), 2)))
    [y] = engine.run({"x": np.float32([1, 2, 3])})
    np.testing.assert_allclose(y, [2, 2, 2 + np.log(2)], 1e-6)
    with pytest.raises(fusile.FusileError, match="Cannot save the operator TorchCall"):
        engine.save(tmp_path / "gamma.fusile")
    assert list(tmp_path.iterdir()) == []

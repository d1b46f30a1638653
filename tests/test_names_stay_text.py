"""Whatever a model calls its tensors, nodes and sizes is shown as text, and never becomes markup or code."""

import os
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fusile
from fusile.cli import main
from fusile.errors import printable
from fusile.ir import formulas
from fusile.targets.cpu.codegen import function
from tests.oracle import assert_same, parse_model, run_onnxruntime

MARK = "canary"
ODD = f"""{MARK}"'></style></script><img src=x onerror=alert(1)>{{{{7*7}}}}&amp;[/b]\x1b[2J\u202e\nraise %0 @self"""


def model_with_names(rename):
    model = parse_model(
        "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)\n b = MatMul(a, w)\n y = Concat<axis=0>(b, x) }",
        weights={"w": np.eye(64, dtype="float32")[::-1] / 3},
    )
    for node in model.graph.node:
        node.name = rename(f"to {node.output[0]}")
        node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
    for named in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        named.name = rename(named.name)
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = rename(f"rows of {tensor.name[-1]}")
    return model


MODEL = model_with_names(lambda name: ODD + name)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(MODEL, "model.onnx")


def output_of(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    return result.output


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.markup, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.markup.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


def test_in_the_page(tmp_path):
    (tmp_path / "model.onnx").rename(file := "&lt;.onnx")
    output_of(f"explain {file} --html page.html")
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert all(printable(text) in page.text for text in (file, ODD + "x", ODD + "y", ODD + "to a"))
    assert "\x1b" not in page.text and "\u202e" not in page.text
    tags = [tag for tag, _ in page.markup]
    assert MARK not in str(page.markup) and "img" not in tags and tags.count("script") == 1


@pytest.mark.parametrize(
    "command", ["run", "perf --runs 1", "verify", "inspect", "explain", "explain --after import", "run --shape no=1"]
)
def test_on_the_terminal(command):
    text = output_of(f"{command} model.onnx")
    assert r"&amp;[/b]\x1b[2J\u202e\nraise" in text
    assert "\x1b" not in text and "\u202e" not in text and "\nraise" not in text


def test_beside_the_spinner():
    environment = {**os.environ, "TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "500"}
    show = f"from fusile.progress import report, reported\nwith reported('', at_once=True): report({ODD!r})"
    done = subprocess.run([sys.executable, "-c", show], env=environment, capture_output=True, text=True, check=True)
    assert printable(ODD) in done.stderr


def test_in_generated_code(monkeypatch, rng):
    llvm, make_code = [], function.Code
    monkeypatch.setattr(function, "Code", lambda *fields: llvm.append(str(fields)) or make_code(*fields))
    model = model_with_names(lambda name: f"{ODD} in code {name}")  # no other test has had kernels written for these
    feeds = {model.graph.input[0].name: rng.standard_normal((5, 64), "float32")}
    assert_same(fusile.compile(model).run(feeds), run_onnxruntime(model, feeds))
    assert llvm and not any(MARK in text for text in llvm)


def test_in_generated_formulas(monkeypatch):
    python = []
    monkeypatch.setattr(formulas, "exec", lambda text, names: python.append(text) or exec(text, names), raising=False)
    assert formulas.compile_formulas([fusile.Dim(ODD) * 2 + 1])({ODD: 3}) == [7]
    assert python and not any(MARK in text for text in python)


def test_in_the_text_form():
    program = fusile.parse_onnx(MODEL)
    assert fusile.Program.from_text(program.to_text()) == program

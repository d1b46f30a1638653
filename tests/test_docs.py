"""The manual's examples run, its links lead somewhere, and its tables keep up with the code."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from fusile import cli
from fusile.passes.runner import pass_name
from fusile.targets import Options, find_target

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def beside_model(tmp_path, monkeypatch, rng):
    """Works in a folder with the model.onnx that usage.md describes."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        layer (float[batch, 4] x) => (float[batch, 4] y) {
            hidden = MatMul(x, weights)
            y = Relu(hidden)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((4, 4), "float32"), "weights"))
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, beside_model):
    """Each page is one script, in a process of its own because some register operators."""
    Path("page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("line", blocks(DOCS / "commands.md", "sh")[0].splitlines())
def test_commands_run(line, beside_model):
    result = CliRunner().invoke(cli.main, shlex.split(line)[1:])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_pass_is_described():
    text = (DOCS / "architecture.md").read_text("utf-8")
    assert [name for name in map(pass_name, find_target("cpu", Options()).passes()) if f"`{name}`" not in text] == []


def test_the_operator_table_is_current():
    """`make docs` mends a failure. The last column takes too long to derive here."""
    script = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))
    rows = re.findall(r"^\| (\w+) \| ([\d, -]+|none) \|", (DOCS / "operators.md").read_text("utf-8"), re.MULTILINE)
    assert rows == [(kind, script["opsets"](domain, kind)) for domain, kind in script["operators"]()]

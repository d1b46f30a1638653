import base64
import hashlib
import itertools
import re

import onnx
import pytest
from click.testing import CliRunner

import fusile
from fusile.cli import main
from fusile.targets import Limits
from fusile.tools.explain_page.arena import lifetimes
from fusile.tools.explain_page.graph import fused_graph
from fusile.tools.explain_page.roofline import Roofline
from fusile.tools.memory import memory_use
from fusile.tools.perf import KernelTime, trace_kernels
from tests.networks import bert
from tests.oracle import parse_model


@pytest.fixture(scope="module")
def trace():
    model, feeds = bert()
    return trace_kernels(fusile.compile(model), feeds(2, 5), None, runs=1)


def explain(model, folder, *options):
    onnx.save(model, folder / "model.onnx")
    return CliRunner().invoke(main, ["explain", str(folder / "model.onnx"), *map(str, options)], catch_exceptions=False)


def test_the_page_holds_everything_and_fetches_nothing(tmp_path):
    assert explain(bert().model, tmp_path, "--html", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(part in page for part in ('class="lanes"', 'class="roof"', 'class="buffer matmul"', "<code>gelu</code>"))
    assert not re.search(r"src=|href=|url\(|@import|https?:", page)
    [script] = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    assert f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in page


@pytest.mark.parametrize(
    "text",
    [
        "g (float[2] x) => (float[2] x) { unused = Neg(x) }",
        "g (float[0] x) => (float[0] y) { y = Neg(x) }",
        "g (float[2, 3] x) => (float[3, 2] y) { y = Transpose(x) }",
        "g (float[n] x) => (float[1, m] y) { a = NonZero(x)\n b = Cast<to=1>(a)\n y = Softmax(b) }",
        "g (float[2, 2] x) => (seq(float) y) { a = Det(x)\n y = SequenceConstruct(a, a) }",
        """g (float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }>
        }""",
    ],
)
def test_odd_programs_get_a_page(text, target, tmp_path):
    assert explain(parse_model(text), tmp_path, "--target", target, "--html", tmp_path / "page.html").exit_code == 0
    assert f"model.onnx on {target}" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(("options", "message"), [([], "Cannot write"), (["--json"], "neither --after nor --json")])
def test_errors(options, message, tmp_path):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    result = explain(model, tmp_path, "--target", "ref", "--html", tmp_path / "absent" / "page.html", *options)
    assert result.exit_code == 2 and message in result.output


def test_edges_lead_through_views_and_not_through_buffers(rng):
    program = fusile.Program.from_text("""
        main(x: f32[16, 16], w: f32[16, 16]):
            a = matmul(x, w)
            b = matmul(transpose(a, order=[1, 0]), w)
            c = matmul(b, a)
            return matmul(c, c), b""")
    engine = fusile.compile(program)
    trace = trace_kernels(engine, {name: rng.standard_normal((16, 16), "float32") for name in "xw"}, None, runs=1)
    rows = fused_graph(trace, ["last", "b"])
    products = [index for index, time in enumerate(trace.kernels.values()) if time.flops]

    def reached(index):
        return {end for at in rows[index].readers for end in ([products.index(at)] if at in products else reached(at))}

    assert [reached(index) for index in products] == [{1, 2}, {2}, {3}, set()]
    assert [rows[index].outputs for index in products] == [[], ["b"], [], ["last"]]
    assert {name for row in rows for name in row.inputs} == {"x", "w"}


def test_no_edge_runs_through_another_kernel(trace):
    rows = fused_graph(trace, ["y"])
    assert max(row.lane for row in rows) > 1
    for index, row in enumerate(rows):
        assert row.lane not in [other.lane for other in rows[index + 1 : max(row.readers, default=0)]]


def test_buffers_fit_the_arena_and_never_overlap(trace):
    buffers, rows = lifetimes(trace), fused_graph(trace, ["y"])
    assert 0 <= memory_use(trace.module, trace.sizes).arena_bytes - max(x.start + x.size for x in buffers) < 64
    for buffer in buffers:
        assert all(user in buffer.kernels for at in buffer.writers for user in (at, *rows[at].readers))
    for a, b in itertools.combinations(buffers, 2):
        assert not set(a.kernels) & set(b.kernels) or a.start + a.size <= b.start or b.start + b.size <= a.start


def test_a_kernel_at_its_limit_lies_on_the_roof(rng):
    limits = Limits(gflops=100, gigabytes_per_second=20)
    work = (10 ** rng.uniform(3, 6, (20, 2))).astype(int).tolist()
    timed = [(limits.seconds_for(*each), *each) for each in work]
    kernels = [KernelTime(None, time * 1e3, flops / time / 1e9, None, flops, moved) for time, flops, moved in timed]
    chart = Roofline(kernels, limits)
    (left, bottom), (ridge, top), _ = chart.roof
    assert len(chart.dots) == 20 and all(-1e-9 <= at <= 1 for point in chart.roof for at in point)
    for x, y in chart.dots.values():
        assert 0 < x < 1 and y == pytest.approx(min(top, bottom + (x - left) * (top - bottom) / (ridge - left)))

"""Models that are too deep, too large or plain wrong end in a result or a FusileError."""

import inspect
import tracemalloc

import numpy as np
import onnx
import pytest

import fusile
from fusile import Dim, FusileError, Shape
from fusile.frontends.onnx import limits
from fusile.ir import capacity
from tests.oracle import assert_agrees, parse_model
from tests.programs import program

X = np.float32([1, -2, 3])


def nested(depth, kind="If"):
    """Built in place, since neither parser of onnx's reads this deep."""
    model = parse_model("g (float[n] x, bool c, int64 once) => (y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type=kind, input=["c"] if kind == "If" else ["once", "c", "x"], output=[f"y{level}"])
        if kind == "If":
            node.attribute.add(name="else_branch", type="GRAPH").g.output.add(name="x")
            graph = node.attribute.add(name="then_branch", type="GRAPH").g
        else:
            graph = node.attribute.add(name="body", type="GRAPH").g
            graph.input.extend(onnx.ValueInfoProto(name=f"{name}{level}") for name in ("step", "go", "carried"))
            graph.output.add(name=f"go{level}")
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def calling(depth, calls, also=""):
    """Each of `depth` functions calls the next one `calls` times."""
    bodies = [" ".join(f"t{at + 1} = local.F{level + 1}(t{at})" for at in range(calls)) for level in range(depth - 1)]
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    functions = [f"{header} F{level} (t0) => (t{calls}) {{ {body} }}" for level, body in enumerate(bodies)]
    last = f"{header} F{depth - 1} (a) => (b) {{ b = Neg(a) }}"
    return parse_model("\n".join([f"g (float[n] x) => (y) {{ {also or 'y = local.F0(x)'} }}", *functions, last]))


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_subgraphs_nest_up_to_the_limit(kind, target):
    engine = fusile.compile(nested(limits.MAX_NESTING, kind), target)
    assert engine.run({"x": X, "c": True, "once": 1})[0].tolist() == [-1, 2, -3]


def test_functions_nest_up_to_the_limit(target):
    assert fusile.compile(calling(limits.MAX_NESTING, 1), target).run({"x": X})[0].tolist() == [-1, 2, -3]


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 1000])
@pytest.mark.parametrize("build", [nested, lambda depth: calling(depth, 1)], ids=["subgraphs", "functions"])
def test_deeper_nesting_is_refused(build, depth):
    with pytest.raises(FusileError, match="nested more than 32 deep"):
        fusile.compile(build(depth))


def test_a_function_counts_at_its_deepest_call():
    with pytest.raises(FusileError, match="nested more than 32 deep"):
        fusile.compile(calling(40, 1, also="h = local.F20(x)  y = local.F0(h)"))


def test_functions_that_multiply_are_refused_without_being_expanded():
    with pytest.raises(FusileError, match="more than 1,000,000 nodes"):
        fusile.compile(calling(30, 10))


def test_unrolled_steps_count_as_nodes(monkeypatch):
    monkeypatch.setattr("fusile.builder.limits.MAX_NODES", 100)
    model = parse_model("""g (float[3] x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (i, go, v) => (go, w) {
            first = Constant <value_ints = [0]> ()
            a = Neg(v)  b = Abs(a)  c = Neg(b)
            w = Unsqueeze(c, first)
        }>
    }""")
    engine = fusile.compile(model, "ref")
    assert engine.run({"x": X, "n": 3})[0].shape == (1, 1, 1, 3)
    with pytest.raises(FusileError, match="more than 100 nodes"):
        engine.run({"x": X, "n": 40})


def test_a_shape_with_a_billion_entries_is_refused():
    with pytest.raises(FusileError, match="more than 1,000,000"):
        fusile.compile(parse_model("g (float[1] x, int64[1000000000] dims) => (y) { y = Expand(x, dims) }"))


def expanding(dims, known):
    declared, weights = ("", {"dims": np.int64(dims)}) if known else (f", int64[{len(dims)}] dims", {})
    model = parse_model(f"g (float[1] x{declared}) => (y) {{ wide = Expand(x, dims)  y = Neg(wide) }}", weights=weights)
    return model, {"x": [1]} if known else {"x": [1], "dims": dims}


@pytest.mark.parametrize("known", [True, False], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**62], "too large for any memory"),
        ([2**31, 2**31], "too large for any memory"),
        ([2**63 - 1, 2**63 - 1], "too large for any memory"),
        ([2**62, 0], "too large for any memory"),
        ([2**45], "not enough memory for 140,737,488,355,"),
        ([1] * 65, "at most 64 axes"),
        ([-5], "-5"),
    ],
)
def test_a_tensor_that_cannot_exist_is_refused(dims, message, known, target):
    model, feeds = expanding(dims, known)
    with pytest.raises(FusileError, match=f"(Expand|Neg) node .*{message}"):
        fusile.compile(model, target).run(feeds)


@pytest.fixture
def small_container(monkeypatch, tmp_path):
    """100 MB, by the second of the files. The first has no limit."""
    files = [tmp_path / "unlimited", tmp_path / "absent", tmp_path / "limited"]
    files[0].write_text("max\n"), files[2].write_text("100000000\n")
    monkeypatch.setattr(capacity, "_CONTAINER_LIMITS", files)
    capacity.memory_limit.cache_clear()
    yield
    capacity.memory_limit.cache_clear()


@pytest.mark.parametrize("known", [True, False], ids=["constant", "fed"])
def test_what_the_system_would_grant_is_refused_before_it_is_allocated(small_container, known, target):
    model, feeds = expanding([30_000_000], known)
    engine = fusile.compile(model, target)
    tracemalloc.start()
    try:
        with pytest.raises(FusileError, match="this process can have 100,000,000"):
            engine.run(feeds)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_the_buffers_of_a_call_must_fit_together(small_container):
    engine = fusile.compile(program("main(x: f32[n, 1], y: f32[n]):\n return add(x, y), sub(x, y), mul(x, y)"))
    with pytest.raises(FusileError, match="not enough memory for 108,000,000 bytes"):
        engine.run({"x": np.ones((3000, 1), "f"), "y": np.ones(3000, "f")})
    assert engine.run({"x": X[:, None], "y": X})[2].tolist() == np.outer(X, X).tolist()


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint64"])
def test_integer_division_never_traps(kind, target):
    nodes = "q = Div(a, b)  r = Mod(a, b)  s = Mod <fmod = 1> (a, b)"
    a, b = np.array([5, 0, np.iinfo(kind).min] * 11, kind), np.array([0, 0, -1] * 11).astype(kind)
    fed = fusile.compile(parse_model(f"g ({kind}[n] a, {kind}[n] b) => (q, r, s) {{ {nodes} }}"), target)
    folded = fusile.compile(parse_model(f"g () => (q, r, s) {{ {nodes} }}", weights={"a": a, "b": b}), target)
    for results in (fed.run({"a": a, "b": b}), folded.run()):
        assert [x.tolist() for x in results] == [[0, 0, np.iinfo(kind).min] * 11, [0] * 33, [0] * 33]


@pytest.mark.parametrize("width", ["m", "0"])
@pytest.mark.parametrize("kind", ["Gather", "GatherND"])
def test_a_bad_index_is_reported_although_the_result_is_empty(kind, width, target):
    engine = fusile.compile(
        parse_model(f"g (float[3, {width}] x, int64[k, 1] i) => (y) {{ y = {kind}(x, i) }}"), target
    )
    x = np.ones((3, 0), np.float32)
    assert engine.run({"x": x, "i": [[2], [-3]]})[0].size == 0
    with pytest.raises(FusileError, match="index 3 is outside axis 0"):
        engine.run({"x": x, "i": [[0], [3]]})


def chained(count, step, first="Identity(x)", last="Identity"):
    steps = " ".join(step.format(f"t{at}", out=f"t{at + 1}") for at in range(count))
    weights = {"one": np.int64([1]), "back": np.int64([-1])}
    return parse_model(f"g (float[n] x) => (y) {{ t0 = {first} {steps} y = {last}(t{count}) }}", weights=weights)


def test_slices_of_slices_keep_their_formulas_short(target):
    calls = [{"x": np.arange(length, dtype=np.float32)} for length in (100, 75, 41, 3, 0)]
    assert_agrees(chained(20, "{out} = Slice({}, one, back)"), target, *calls)


def test_a_size_that_is_squared_again_and_again_is_left_to_the_run(target):
    assert_agrees(chained(40, "{out} = Mul({0}, {0})", first="Shape(x)"), target, {"x": X[:1]}, {"x": X[:0]})


def test_a_formula_that_explodes_is_refused():
    with pytest.raises(FusileError, match="formula for a size"):
        Shape("float32", [Dim(f"n{axis}") + 1 for axis in range(40)])


def test_a_size_may_come_from_a_chain_longer_than_pythons_stack():
    model = chained(1200, "{out} = Sub({}, one)", first="Cast <to = 7> (x)", last="ConstantOfShape")
    assert fusile.compile(model, "ref", shapes={"n": 1}).run({"x": [1203]})[0].shape == (3,)


@pytest.mark.parametrize("name", [name for name in fusile.passes.__all__ if name.islower()])
def test_a_pass_asks_for_the_module_of_a_program(name):
    step = getattr(fusile.passes, name)
    others = [None for each in inspect.signature(step).parameters.values() if each.default is each.empty][1:]
    with pytest.raises(FusileError, match=rf"{name} takes a module, such as `program.main`, not a Program"):
        step(program("main(x: f32[2]):\n return neg(x)"), *others)

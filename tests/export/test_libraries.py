"""Exported libraries, as C programs use them."""

import ctypes
import os
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import fusile
from fusile import Dim, FusileError
from fusile.cli import main
from fusile.tools.export.zig import run_zig
from tests.export.library import ARM, HOST, Library, Tensor
from tests.networks import NETWORKS, decoder
from tests.oracle import assert_same, parse_model
from tests.programs import program, random_feeds
from tests.targets.test_schedule import WALK, walk_feeds

LOOKUP = parse_model(
    """g (int64[n] ids, float[n, 4] x, int64[2] dims) => (y, z) {
        rows = Gather(table, ids)
        y = Add(rows, x)
        one = Constant <value_float = 1.0> ()
        wide = Expand(one, dims)
        z = Neg(wide)
    }""",
    weights={"table": np.arange(20, dtype=np.float32).reshape(5, 4)},
)
GOOD = {"ids": np.array([4, 0]), "x": np.ones((2, 4), np.float32), "dims": np.array([2, 3])}


@pytest.mark.parametrize(("system", "cpu"), [(HOST, None), (ARM, "neoverse-n1")])
@pytest.mark.parametrize("name", [*NETWORKS, "decoder"])
def test_networks_agree_with_the_engine_at_any_sizes(name, system, cpu):
    model, feeds = NETWORKS.get(name, decoder)()
    library, engine = Library(model, system, cpu=cpu), fusile.compile(model)
    for size in [(1, 17), (3, 40)]:
        assert_same(library.run(feeds(*size)), engine.run(feeds(*size)), 1e-4 if cpu else 0)


@pytest.mark.parametrize("system", [HOST, ARM])
def test_loops_and_callers_on_several_threads(system, rng):
    library, feeds = Library(WALK, system), walk_feeds(rng, 300)
    assert_same(library.run(feeds, seconds=0.3, callers=4), fusile.compile(WALK).run(feeds), 1e-4)
    source = program("main(a: f32[m, 96], b: f32[96, 200]):\n return softmax(matmul(a, b))")
    feeds = random_feeds(source, m=500)
    assert_same(Library(source, system).run(feeds, seconds=0.3, callers=4), source.evaluate(feeds), 1e-4)


def test_results_that_no_kernel_writes():
    source = program("""main(x: bool[n, 2], s: f64[()]):
        y = neg(s)
        return x, literal(u8[2](7, 8)), y, y, transpose(x, order=[1, 0])""")
    library = Library(source)
    for rows in (0, 3):
        assert_same(library.run(feeds := random_feeds(source, n=rows)), source.evaluate(feeds), 0)


@pytest.mark.parametrize(
    ("system", "cpu"), [(HOST, None), (ARM, "generic"), (ARM, "neoverse-n1"), (ARM, "neoverse-v1")]
)
@pytest.mark.parametrize("mode", ["int8-dynamic", "int4-dynamic", "int4-weights"])
def test_quantized_models(mode, system, cpu):
    model, feeds = decoder()
    quantized = fusile.quantize(model, mode, progress=False)
    assert_same(Library(quantized, system, cpu=cpu).run(feeds(2, 9)), quantized.evaluate(feeds(2, 9)), 2e-2)


def test_an_engine_and_a_saved_file_bring_their_options(tmp_path):
    model, feeds = NETWORKS["bert"]()
    engine = fusile.compile(model, precision="bf16", shapes={"batch": Dim(max=2)})
    engine.save(tmp_path / "saved.fusile")
    library = Library(tmp_path / "saved.fusile")
    assert_same(library.run(feeds(2, 9)), engine.run(feeds(2, 9)), 0)
    fusile.export(pickle.loads(pickle.dumps(engine)), tmp_path / "net")
    assert (tmp_path / "net.weights").read_bytes() == library.weights.read_bytes()


class Loaded:
    """A library in this process."""

    def __init__(self, path):
        self.name, self.weights = path.name, path.with_suffix(".weights")
        self.library = ctypes.CDLL(str(path.with_name(f"lib{path.name}.so")), ctypes.RTLD_GLOBAL)
        self["error"].restype = ctypes.c_char_p

    def __getitem__(self, function):
        return getattr(self.library, f"{self.name}_{function}")

    def check(self, status):
        if status:
            raise FusileError(self["error"](status).decode())

    def open(self, weights=None, threads=0):
        self.check(
            self["open"](os.fsencode(weights or self.weights), threads, ctypes.byref(model := ctypes.c_void_p()))
        )
        return model

    def run(self, model, inputs, count):
        """The first element of each result, as a float32."""
        tensors = [x if isinstance(x, Tensor) else Tensor.of(x) for x in inputs]
        self.check(self["run"](model, (Tensor * len(tensors))(*tensors), outputs := (Tensor * count)()))
        firsts = [ctypes.c_float.from_address(output.data).value for output in outputs]
        for output in outputs:
            self["release"](ctypes.byref(output))
        return firsts


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    fusile.export(LOOKUP, path := tmp_path_factory.mktemp("lookup") / "lookup", shapes={"n": Dim(max=9000)})
    return Loaded(path)


BAD_CALLS = [
    ({"x": np.ones((2, 4))}, "its type must be 1, for float32"),
    ({"x": np.ones(8, np.float32)}, "its rank must be 2"),
    ({"x": np.ones((2, 5), np.float32)}, "axis 1 must be 4"),
    ({"x": np.ones((3, 4), np.float32)}, "axis 0 must be in keeping"),
    ({"ids": np.zeros(9001, np.int64)}, "axis 0 must be at most 9000"),
    ({"ids": Tensor(None, 7, 1, (-1,))}, "axis 0 must be at least 0"),
    ({"ids": Tensor(None, 7, 1, (2,))}, "null pointer"),
    ({"ids": np.array([4, 5])}, "Gather node 'rows': an index is out of range"),
    ({"dims": np.array([-2, 3])}, "Expand node 'wide'"),
    ({"dims": np.array([2**20, 2**20])}, "not enough memory"),
    ({"dims": np.array([2**40, 2**40])}, "too large"),
]


@pytest.mark.parametrize(("wrong", "message"), BAD_CALLS)
def test_a_bad_call_is_a_status_and_leaves_the_model_whole(lookup, wrong, message):
    model = lookup.open()
    with pytest.raises(FusileError, match=re.escape(message)):
        lookup.run(model, (GOOD | wrong).values(), 2)
    assert lookup.run(model, GOOD.values(), 2) == [17, -1]
    lookup["close"](model)


def test_bad_weights_are_a_status(lookup, tmp_path):
    whole, file = lookup.weights.read_bytes(), tmp_path / "other.weights"
    other = parse_model("g (float[4] x) => (y) { y = Add(x, w) }", weights={"w": np.arange(4, dtype=np.float32)})
    fusile.export(other, tmp_path / "other")
    cases = [(file.read_bytes(), "another library"), (b"GGUF" * 99, "not one of"), (whole + b"\0", "longer")]
    for content, message in [*cases, *((whole[:size], "cut short") for size in (0, 5, 20, len(whole) - 1))]:
        file.write_bytes(content)
        with pytest.raises(FusileError, match=message):
            lookup.open(file)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FusileError, match="Cannot open"):
            lookup.open(path)
    assert b"null" in lookup["error"](lookup["open"](None, 0, None)) and b"no such" in lookup["error"](-1)


def test_nothing_leaks(lookup):
    large = GOOD | {"dims": np.array([300, 1000])}

    def use():
        model = lookup.open()
        for wrong, _ in BAD_CALLS:
            with pytest.raises(FusileError):
                lookup.run(model, (large | wrong).values(), 2)
        lookup.run(model, large.values(), 2)
        lookup["close"](model)
        process = psutil.Process()
        return np.array([process.num_threads(), process.num_fds(), process.memory_info().vms >> 22])

    before = [use() for _ in range(5)][-1]
    assert ([use() for _ in range(100)][-1] - before <= [0, 0, 1]).all()


def test_two_models_live_in_one_process(tmp_path):
    """Their kernels have the same names, and their headers are included together, as C and as C++."""
    for name, factor in (("double_it", 2), ("treble", 3)):
        fusile.export(program(f"main(x: f32[n]):\n return mul(x, literal(f32[1]({factor})))"), tmp_path / name)
    libraries = [Loaded(tmp_path / name) for name in ("double_it", "treble")]
    models, x = [library.open() for library in libraries], np.ones(100_000, np.float32)
    assert [library.run(model, [x], 1) for library, model in zip(libraries, models, strict=True)] == [[2], [3]]
    assert_compiles(tmp_path, "double_it", "treble")


def assert_compiles(folder, *names):
    (folder / "user.c").write_text("".join(f'#include "{name}.h"\n' for name in names))
    for language in (["-std=c99"], ["-x", "c++", "-std=c++11"]):
        run_zig("cc", *language, "-Wall", "-Wextra", "-pedantic", "-Werror", "-c", "user.c", folder=folder)


def test_names_stay_text(tmp_path):
    source, name = fusile.Program(), '*/ #error "x"\n/* ??/ é\\'
    source.main.add_return([source.main.add_parameter(name, fusile.Shape("float32", [Dim("a") * Dim("a"), Dim("a")]))])
    fusile.export(source, tmp_path / "odd")
    assert_compiles(tmp_path, "odd")
    library = Loaded(tmp_path / "odd")
    with pytest.raises(FusileError, match=re.escape(repr(name))):
        library.run(library.open(), [np.ones((3, 2), np.float32)], 1)


def test_a_processor_that_lacks_an_instruction_is_a_status():
    with pytest.raises(FusileError, match="This processor lacks"):
        Library(LOOKUP, ARM, emulated="cortex-a53", cpu="neoverse-n1").run(GOOD)
    assert Library(LOOKUP, ARM, emulated="cortex-a53").run(GOOD)[0][0, 0] == 17


@pytest.mark.parametrize(
    ("triple", "file", "magic"),
    [("arm64-apple-darwin", "libnet.dylib", b"\xcf\xfa\xed\xfe"), ("x86_64-pc-windows-msvc", "net.dll", b"MZ")],
)
def test_other_systems_link(triple, file, magic, tmp_path):
    (tmp_path / "model.onnx").write_bytes(NETWORKS["bert"]().model.SerializeToString())
    command = ["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out/net"), "--target-triple", triple]
    assert file in CliRunner().invoke(main, command).output
    content = (tmp_path / "out" / file).read_bytes()
    assert content.startswith(magic) and b"net_release" in content


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("g (float[2, 2] x) => (y) { y = Det(x) }", {}, "host steps.*Det node 'y'"),
        ("g (string[2] x) => (x) { }", {}, "Cannot export the input 'x'"),
        ("g (float[] x) => (y) { y = Neg(x) }", {}, "does not declare the shape"),
        ("g (float[2] x) => (x) { }", {"cpu": "z80"}, "no processor 'z80'.*choose from"),
        ("g (float[2] x) => (x) { }", {"target_triple": "riscv64-linux"}, "choose from"),
        ("g (float[2] x) => (x) { }", {"path": "my net"}, "a name in C"),
        ("g (float[2] x) => (x) { }", {"path": "while"}, "use the name 'while'"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_writes_nothing(text, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FusileError, match=message):
        fusile.export(parse_model(text), **{"path": "net"} | options)
    assert not any(tmp_path.iterdir())


def test_the_example_classifies_with_an_empty_environment(tmp_path, rng):
    model, pixels = NETWORKS["resnet"]().model, rng.integers(0, 256, (448, 224, 3), np.uint8)
    (tmp_path / "photo.ppm").write_bytes(b"P6\n224 448\n255\n" + pixels.tobytes())
    fusile.export(model, tmp_path / "net")
    example = Path(__file__).parents[2] / "examples" / "classify.c"
    linked = ["-I.", "-L.", "-lnet", "-Wl,-rpath,$ORIGIN", "-o", "classify"]
    run_zig("cc", "-target", f"{HOST}-gnu.2.28", "-O2", "-Wall", "-Werror", str(example), *linked, folder=tmp_path)
    command = [tmp_path / "classify", tmp_path / "net.weights", tmp_path / "photo.ppm"]
    printed = subprocess.check_output(command, env={}, text=True)
    image = (pixels[::2] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    [[scores]] = fusile.compile(model, "ref").run({"x": np.float32(image.transpose(2, 0, 1)[None])})
    assert list(map(int, re.findall(r"class (\d+)", printed))) == np.argsort(-scores)[:3].tolist()

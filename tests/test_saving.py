"""Saved files and pickles."""

import json
import os
import pickle
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import fusile
from fusile import Dim, FusileError
from fusile.ir.inputs import TensorInfo
from fusile.storage import archive, saved
from fusile.storage.archive import Writer
from fusile.targets import cpu
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.tools import result_files
from tests.networks import NETWORKS
from tests.oracle import assert_same, parse_model
from tests.programs import program
from tests.test_stream import DECODER, EMPTY, PAIRS

FILES = Path(__file__).parent / "saved"
CASES = sorted((Path(__file__).parent / "cases").glob("*.onnxtxt"))
ON_CPU_TOO = ("if-", "loop-", "odd-", "outputs-", "empty-", "unnamed-")
ADD = parse_model("g (float[a, b] x, float[c, b] y) => (float[a, b] z) { z = Add(x, y) }")
BROADCAST = {"x": np.ones((3, 2), np.float32), "y": np.float32([[1, 2]])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fusile"


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(archive, "_KEPT_IN_MEMORY", 0)


@pytest.fixture
def reloaded(path):
    def reload(engine):
        engine.save(path)
        return fusile.load(path)

    return reload


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_a_loaded_engine_gives_the_same_bits_without_compiling(name, reloaded, compilations):
    model, feeds = NETWORKS[name]()
    engine = fusile.compile(model)
    compilations.clear()
    loaded = reloaded(engine)
    for sizes in [(1, 16), (2, 21)]:
        assert_same(loaded.run(feeds(*sizes)), engine.run(feeds(*sizes)), tolerance=0)
    assert (loaded.inputs, loaded.outputs, loaded.host_steps) == (engine.inputs, engine.outputs, [])
    assert not compilations


@pytest.mark.parametrize(
    ("case", "where"),
    [(case, "ref") for case in CASES] + [(case, "cpu") for case in CASES if case.stem.startswith(ON_CPU_TOO)],
    ids=lambda value: getattr(value, "stem", value),
)
def test_awkward_models_survive_a_pickle(case, where):
    engine = fusile.compile(onnx.parser.parse_model(case.read_text("utf-8")), where)
    arrays = np.load(case.with_suffix(".npz"))
    feeds = {name: arrays[f"in:{name}"] for name, _ in engine.inputs}
    expected = engine.run(feeds)
    twin = pickle.loads(pickle.dumps(engine))
    assert_same(twin.run(feeds), expected, tolerance=0)
    assert (twin.outputs, twin.host_steps) == (engine.outputs, engine.host_steps)


def test_options_are_saved(target, reloaded):
    model, feeds = NETWORKS["bert"]()
    options = {"shapes": {"batch": 1, "sequence": Dim(max=8)}, "outputs": ["up"], "precision": "bf16", "threads": 1}
    engine = fusile.compile(model, target, **options)
    loaded = reloaded(reloaded(engine))
    assert_same(loaded.run(feeds(1, 8)), engine.run(feeds(1, 8)), tolerance=0)
    assert loaded._compiler.recipe == engine._compiler.recipe
    with pytest.raises(FusileError, match=r"range 0\.\.8"):
        loaded.run(feeds(1, 9))


def test_later_variants_and_streams_are_saved(reloaded, compilations):
    adder, decoder = fusile.compile(ADD), fusile.compile(DECODER)
    expected = adder.run(BROADCAST), decoder.stream(PAIRS).run({"ids": [1, 2], **EMPTY})
    compilations.clear()
    assert_same(reloaded(adder).run(BROADCAST), expected[0])
    assert_same(reloaded(decoder).stream(PAIRS).run({"ids": [1, 2], **EMPTY}), expected[1])
    assert not compilations


def test_a_loaded_engine_compiles_a_variant_when_its_file_is_gone(path, reloaded, as_if_large):
    loaded = reloaded(fusile.compile(ADD))
    path.unlink()
    assert loaded.run(BROADCAST)[0].tolist() == [[2, 3]] * 3 and loaded.variants == 2


def test_a_file_that_is_overwritten_in_place_harms_only_new_variants(path, reloaded, as_if_large):
    loaded = reloaded(fusile.compile(ADD))
    path.write_bytes(b"something else")
    assert loaded.run({"x": [[1]], "y": [[2]]})[0].tolist() == [[3]]
    with pytest.raises(FusileError, match="is damaged"):
        loaded.run(BROADCAST)


@pytest.mark.parametrize("change", ["processor", "release"])
def test_elsewhere_it_is_compiled_again(change, path, monkeypatch, compilations):
    model, feeds = NETWORKS["resnet"]()
    (engine := fusile.compile(model)).save(path)
    if change == "processor":
        monkeypatch.setattr(cpu, "host_isa", lambda: replace(host_isa(), second_cache=1 << 17))
    else:
        monkeypatch.setattr(saved, "code_fingerprint", lambda: "later")
    compilations.clear()
    assert_same(fusile.load(path).run(feeds(1, 16)), engine.run(feeds(1, 16)))
    assert len(compilations) == 1


@pytest.mark.parametrize(("name", "absent"), [("cpu", "onnx"), ("ref", "llvmlite")])
def test_loading_imports_only_what_it_needs(name, absent, path):
    fusile.compile(ADD, name).save(path)
    script = f"""if True:
        import sys, fusile
        assert fusile.load({str(path)!r}).run({{"x": [[1]], "y": [[2]]}})[0].tolist() == [[3]]
        assert {absent!r} not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_literals_of_all_kinds_keep_their_bits(reloaded, rng):
    built = fusile.Program()
    narrow = [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.int8, np.complex64, np.bool_]
    literals = [rng.integers(0, 7, (3, 5)).astype(dtype).T for dtype in narrow]
    literals += [
        np.float32([np.nan, -0.0, np.inf]),
        np.zeros((0, 2)),
        np.int64(7),
        np.array([["a", "\udc80\n"]], object),
    ]
    built.main.add_return([built.main.add_literal(data) for data in literals])
    for result, data in zip(reloaded(fusile.compile(built, "ref")).run(), literals, strict=True):
        assert (result.dtype, result.shape, repr(result.tolist())) == (data.dtype, data.shape, repr(data.tolist()))


def test_a_program_is_saved_at_any_stage(path):
    source = fusile.parse_onnx(NETWORKS["bert"]().model)

    def check(name, module):
        fusile.compile(fusile.Program(module), "ref").save(path)
        assert saved.open_saved(path).opened().main == module, name

    fusile.passes.run_passes(source.main, cpu.Target(cpu.Options()).passes(), observe=check)


def test_a_custom_operator_is_found_by_its_name(target, path, monkeypatch):
    class Scale(fusile.CustomOp):
        name, factor = "saved_scale", 2

        def compute_shape(self, inputs):
            return inputs[0]

        def compute(self, context, shape, inputs):
            return inputs[0] * self.factor + context.attributes["shift"]

    fusile.register_op(Scale())
    fusile.compile(program("main(x: f32[2]):\n return saved_scale(x, shift=0.5)"), target).save(path)
    fusile.register_op(type("Triple", (Scale,), {"factor": 3})())
    assert fusile.load(path).run({"x": [1, 2]})[0].tolist() == [3.5, 6.5]
    monkeypatch.delitem(fusile.ir.op.FACTORIES, "saved_scale")
    with pytest.raises(FusileError, match=r"'saved_scale'.*register_op"):
        fusile.load(path)


def test_compile_and_parse_take_a_saved_file(path):
    model, feeds = NETWORKS["bert"]()
    (engine := fusile.compile(model, "ref", shapes={"batch": 2})).save(path)
    assert_same(fusile.compile(path).run(feeds(2, 5)), engine.run(feeds(2, 5)))
    assert fusile.compile(path, "ref", outputs=["dims"]).run(feeds(2, 5))[0].tolist() == [2, 5]
    assert fusile.parse_onnx(path) == fusile.parse_onnx(model, shapes={"batch": 2})


def test_compile_never_runs_the_machine_code_of_a_file_that_poses_as_a_model(tmp_path, compilations):
    fusile.compile(ADD).save(tmp_path / "upload.onnx")
    fusile.compile(tmp_path / "upload.onnx")
    assert len(compilations) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="lists /proc")
def test_a_small_engine_holds_no_file_and_a_large_one_only_while_it_lives(path, reloaded, monkeypatch):
    def is_open():
        return path in (link.resolve() for link in Path("/proc/self/fd").iterdir())

    engine = reloaded(fusile.compile(ADD))
    assert not is_open()
    monkeypatch.setattr(archive, "_KEPT_IN_MEMORY", 0)
    engine = reloaded(engine)
    assert is_open()
    del engine
    assert not is_open()


WRITERS = {
    "engine": lambda path: fusile.compile(ADD, "ref").save(path),
    "outputs": lambda path: result_files.Writer(str(path), 1).write([], [(TensorInfo("x", None), BROADCAST["x"])]),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_saving_over_a_file_keeps_its_mode(writer, mode, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    WRITERS[writer](path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and path.read_bytes() != b"old"


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dangling", [False, True])
def test_saving_follows_a_symbolic_link(writer, dangling, tmp_path):
    path = tmp_path / "link"
    (real := path.parent / "versions" / "first").parent.mkdir()
    path.symlink_to("versions/first")
    if not dangling:
        real.write_bytes(b"old")
    WRITERS[writer](path)
    assert path.is_symlink() and real.read_bytes() != b"old" and list(real.parent.iterdir()) == [real]


@pytest.mark.parametrize(
    ("make", "message"),
    [(os.mkfifo, "not a regular file"), (os.mkdir, "a folder"), (lambda path: path.symlink_to(path), "symbolic links")],
)
def test_what_is_no_file_is_not_saved_over(make, message, path):
    make(path)
    with pytest.raises(FusileError, match=f"Cannot write .*{message}"):
        WRITERS["engine"](path)
    assert not path.is_file() and list(path.parent.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    (engine := fusile.compile(ADD, "ref")).save(path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FusileError, match=r"Cannot write .*No space left"):
        engine.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:8] + b"\x02" + data[9:], "format version 2.*Upgrade"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:100] + b"?" + data[101:], "fail their checksum"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"", "not a file that Fusile has saved"),
        (lambda data: ADD.SerializeToString(), "not a file that Fusile has saved"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, path):
    path.write_bytes(change((FILES / "model.v1.fusile").read_bytes()))
    with pytest.raises(FusileError, match=message):
        fusile.load(path)


@pytest.mark.parametrize("name", ["model", "program"])
def test_version_1_files_load_for_good(name):
    """Never write these files anew. Their machine code is of another release, so this reads the portable part."""
    data = dict(np.load(FILES / f"{name}.v1.npz"))
    engine = fusile.load(FILES / f"{name}.v1.fusile")
    results = engine.run({label: data[label] for label, _ in engine.inputs})
    assert_same(results, [data[label] for label, _ in engine.outputs])


def test_any_mutation_of_the_bytes_is_refused(path, rng, as_if_large):
    fusile.compile(DECODER).save(path)
    whole = path.read_bytes()
    places = [*range(64), *rng.integers(0, len(whole), 300), len(whole) - 1]
    for place, kind in zip(places, rng.integers(0, 4, len(places)), strict=True):
        flipped = bytes([whole[place] ^ 1 << rng.integers(8)])
        middle = [flipped, b"", b"\0" + whole[place : place + 1], None][kind * (place >= 64)]
        path.write_bytes(whole[:place] if middle is None else whole[:place] + middle + whole[place + 1 :])
        with pytest.raises(FusileError):
            fusile.load(path)


def _mutated(records, rng):
    records, at = list(records), rng.integers(len(records))
    if not isinstance(record := records[at], list):
        records[at] = [None, True, -1, 0, 3, 2**70, "", "float32", "add"][rng.integers(9)]
    elif len(record) == 1 or rng.random() < 0.3:
        records[at] = [[rng.choice([each[0] for each in records if isinstance(each, list)]), *record[1:]], record[:-1]][
            rng.integers(2)
        ]
    else:
        records[at] = list(record)
        records[at][rng.integers(1, len(record))] = int(rng.integers(-2, len(records)))
    return records


@pytest.mark.parametrize("name", ["model", "program"])
def test_malformed_records_under_right_checksums_load_or_are_refused(name, path, rng):
    original = saved.open_saved(FILES / f"{name}.v1.fusile").archive
    blobs = [original.read(blob).tobytes() for blob in range(len(original._sizes))]
    refused = 0
    for section in rng.choice(["program", "signature", "recipe"], 300, p=[0.8, 0.1, 0.1]):
        with path.open("wb") as file:
            writer = Writer(file)
            for blob in blobs:
                writer.add(blob)
            records = _mutated(json.loads(blobs[original.sections[section]]), rng)
            writer.sections = {**original.sections, section: writer.add(json.dumps(records).encode())}
            writer.finish()
        try:
            fusile.compile(path, "ref") if section != "recipe" else saved.open_saved(path).recipe
        except FusileError:
            refused += 1
    assert 100 < refused < 300

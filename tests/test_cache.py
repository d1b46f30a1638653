"""The disk cache of `compile`."""

import operator
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusile
from fusile import FusileError
from fusile.ops.pointwise import Add
from fusile.runtime import blocks
from fusile.storage import archive, saved
from fusile.storage import disk_cache as cache
from fusile.targets import cpu
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from fusile.targets.cpu.kernels.writing import write_kernel
from tests.oracle import assert_same, parse_model
from tests.test_stream import DECODER, EMPTY, PAIRS

FEEDS = {"x": np.ones((2, 500), np.float32), "y": np.ones((2, 500), np.float32)}
BROADCAST = {**FEEDS, "y": FEEDS["y"][:1]}  # needs a second variant


def scaling(factor):
    text = "g (float[a, 500] x, float[b, 500] y) => (float[a, 500] z) { s = Add(x, y)\n z = Mul(s, w) }"
    return parse_model(text, weights={"w": np.full(500, factor, np.float32)})


def factor_of(model, feeds=FEEDS, **options):
    return fusile.compile(model, **options).run(feeds)[0].mean() / 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSILE_CACHE_MB")
    return tmp_path / "cache" / "engines"


@pytest.fixture
def path(tmp_path):
    onnx.save(scaling(3), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def in_new_process(script, path):
    return subprocess.run([sys.executable, "-c", f"import sys, fusile\npath = {str(path)!r}\n{script}"]).returncode


@pytest.mark.parametrize("form", [lambda path: path, lambda path: path.read_bytes(), onnx.load])
def test_a_model_is_compiled_once(form, path, compilations):
    assert [factor_of(form(path)) for _ in range(3)] == [3] * 3 and len(compilations) == 1


def test_a_cached_start_imports_neither_onnx_nor_the_kernels(path, monkeypatch):
    monkeypatch.setattr(cache, "registered_names", list)  # the new process has no custom operators
    fusile.compile(path)
    script = """assert fusile.compile(path).run({"x": [[1] * 500], "y": [[1] * 500]})[0].max() == 6
assert not {"onnx", "fusile.passes", "fusile.targets.cpu.kernels", "fusile.tools"} & set(sys.modules)
assert fusile.targets.cpu.codegen.jit.object_code.cache_info().misses == 0"""
    assert in_new_process(script, path) == 0


def test_a_settled_model_is_not_read_again(path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NANOSECONDS", 0)
    fusile.compile(path)
    monkeypatch.delattr(cache, "_digest")
    assert factor_of(path) == 3


def test_later_variants_are_cached_and_count_when_they_are_needed(path, compilations):
    for _ in range(3):
        engine = fusile.compile(path)
        assert engine.variants == 1
        assert engine.run(BROADCAST)[0].max() == 6 and engine.variants == 2
    assert len(compilations) == 2


def test_streams_are_cached(compilations):
    first, second = (fusile.compile(DECODER).stream(PAIRS).run({"ids": [1, 2], **EMPTY}) for _ in range(2))
    assert_same(second, first)
    assert len(compilations) == 2


@pytest.mark.parametrize("external", [False, True])
def test_a_compile_that_waits_for_a_call_takes_the_weights_as_they_were(external, path):
    weights = np.full(1 << 18, 3, np.float32)
    model = parse_model("g (float[] x) => (y) { y = Mul(x, w) }", weights={"w": weights})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path, save_as_external_data=external, location="weights")
    engine, holder = fusile.compile(path), path.with_name("weights") if external else path
    changed = holder.read_bytes().replace(weights.tobytes(), (2 * weights).tobytes())
    with holder.open("r+b") as file:
        file.write(changed)
    assert engine.variants == 0 and engine.run({"x": np.ones_like(weights)})[0].mean() == 3


@pytest.mark.parametrize("settled", [0, 10**12])
@pytest.mark.parametrize("external", [False, True])
def test_new_weights_of_the_same_size_and_date_are_noticed(external, settled, path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NANOSECONDS", settled)
    onnx.save(scaling(3), path, save_as_external_data=external, location="weights")
    holder = path.with_name("weights") if external else path
    engine, before = fusile.compile(path), holder.stat()
    holder.write_bytes(holder.read_bytes().replace(np.float32(3).tobytes(), np.float32(5).tobytes()))
    os.utime(holder, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert factor_of(path) == 5
    assert engine.run(BROADCAST)[0].max() == 6 and factor_of(path, BROADCAST) == 5


def test_a_touched_model_is_still_cached_and_a_missing_one_is_not(path, compilations):
    fusile.compile(path)
    path.touch()
    assert factor_of(path) == 3 and len(compilations) == 1
    path.unlink()
    with pytest.raises(FusileError, match="Cannot read the model"):
        fusile.compile(path)


def test_options_the_processor_and_the_code_are_noticed(path, monkeypatch, compilations):
    bounded = [{"shapes": {"a": fusile.Dim(max=most)}} for most in (4, 5)]
    options = [{}, *bounded, {"outputs": ["s"]}, {"precision": "fp16"}, {"donate": ["x"]}, {"tune": True}]
    for each in options * 2:
        fusile.compile(path, **each)
    assert len(compilations) == len(options)
    monkeypatch.setattr(cpu, "host_isa", lambda: replace(host_isa(), second_cache=1 << 17))
    fusile.compile(path)
    monkeypatch.setattr(saved, "code_fingerprint", lambda: "edited")
    fusile.compile(path)
    assert len(compilations) == len(options) + 2


def test_faulty_machine_code_of_an_earlier_release_is_never_run(path, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(saved, "code_fingerprint", lambda: "earlier")
        earlier.setitem(EMITTERS, Add, operator.sub)
        write_kernel.cache_clear()
        fusile.compile(path).save(file := tmp_path / "model.fusile")
        write_kernel.cache_clear()
        earlier.setitem(EMITTERS, Add, operator.add)
        assert factor_of(path) == fusile.load(file).run(FEEDS)[0].mean() == 0  # both hold the fault
    assert factor_of(path) == fusile.load(file).run(FEEDS)[0].mean() / 2 == 3


def test_the_fingerprint_of_the_code_sees_any_edit(tmp_path, monkeypatch):
    (file := tmp_path / "deep" / "kernel.py").parent.mkdir()
    monkeypatch.setattr(saved.importlib.resources, "files", lambda package: tmp_path)
    assert len({file.write_text(text) and saved.code_fingerprint.__wrapped__() for text in ("1", "2", "1")}) == 2


def test_code_around_a_custom_operator_is_not_cached():
    model = parse_model("g (float[2] x) => (float[] y) { y = my.CachedRepeat(x) }")
    for count in (2, 3):

        class Repeat(fusile.CustomOp):
            name, times = "CachedRepeat", count

            def compute_shape(self, inputs):
                return fusile.Shape("float32", [2 * self.times])

            def compute(self, context, shape, inputs):
                return inputs[0].repeat(self.times)

        fusile.register_op(Repeat())
        assert fusile.compile(model).outputs[0].shape.dims == (2 * count,)


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch, compilations):
    def table(value):
        weights = {"w": np.full((100, 250), value, np.float32)}
        return parse_model("g (int64[1] i) => (float[1, 250] y) { y = Gather(w, i) }", weights=weights)

    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    for value in range(1, 9):
        fusile.compile(table(0))
        fusile.compile(table(value))
        assert 0 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 10**6
    assert len(compilations) == 9
    monkeypatch.setenv("FUSILE_CACHE_MB", "lots")
    with pytest.raises(FusileError, match="FUSILE_CACHE_MB"):
        fusile.compile(table(0))


def test_what_is_too_large_is_neither_hashed_nor_cached(path, folder, monkeypatch):
    monkeypatch.setattr(cache, "MAPPED_TABLE_BYTES", 2000)
    assert factor_of(path) == 3
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    monkeypatch.delattr(cache, "_digest")
    (model := scaling(5)).doc_string = " " * 600_000
    onnx.save(model, path)
    assert factor_of(path) == 5 and not list(folder.iterdir())


def test_only_what_is_private_is_trusted(path, folder, compilations):
    fusile.compile(path)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())} == {0o700, 0o600}
    [code] = folder.glob("*.code")
    for count, shared in enumerate([code, folder], 2):
        shared.chmod(0o777)
        assert factor_of(path) == 3 and len(compilations) == count


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_damaged_entry_is_made_again(as_bytes, path, folder, rng):
    model = path.read_bytes() if as_bytes else path
    for _ in range(25):
        fusile.compile(model)
        for entry in folder.iterdir():
            data = bytearray(entry.read_bytes())
            data[place := rng.integers(len(data))] ^= 1
            if rng.random() < 0.7:
                entry.write_bytes(data if rng.random() < 0.8 else data[:place])
        assert factor_of(model, BROADCAST) == 3


def test_a_killed_writer_leaves_nothing_that_lasts(path, folder):
    script = """import os
fusile.storage.archive.Writer.finish = lambda self: os.kill(os.getpid(), 9)
fusile.compile(path)"""
    assert in_new_process(script, path) == -signal.SIGKILL
    [partial] = folder.iterdir()
    os.utime(partial, (0, time.time() - 2 * 3600))
    assert factor_of(path) == 3
    assert sorted(entry.suffix for entry in folder.iterdir()) == [".code", ".model"]


def test_writers_may_race(path, folder, compilations):
    with ThreadPoolExecutor(4) as writers:
        assert list(writers.map(factor_of, [path] * 4)) == [3] * 4
    compilations.clear()
    assert factor_of(path) == 3 and not compilations and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("room", [0, 1])
def test_a_full_disk_costs_only_the_cache(room, path, folder, monkeypatch):
    finishes = [archive.Writer.finish] * room

    def finish(writer):
        if not finishes:
            raise OSError(28, "No space left on device")
        finishes.pop()(writer)

    monkeypatch.setattr(archive.Writer, "finish", finish)
    assert factor_of(path, BROADCAST) == 3 and len(list(folder.iterdir())) == room


def test_a_read_only_cache_serves_what_it_has(path, monkeypatch, compilations):
    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    fusile.compile(path)
    for name in ("open", "utime", "unlink"):  # file permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert factor_of(path) == 3 and len(compilations) == 1
    assert factor_of(scaling(5), BROADCAST) == 5


def test_a_cache_that_cannot_be_made_is_done_without(path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(path / "inside a file"))
    assert factor_of(path) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps entries")
def test_a_large_entry_is_mapped_and_still_checked(folder, monkeypatch, compilations, rng):
    monkeypatch.setattr(blocks, "_MOSTLY", 0)  # whatever pages this file system has
    monkeypatch.setattr(archive, "_THREADED_FROM", 0)
    weights, x = rng.standard_normal((1200, 1000), np.float32), np.eye(2, 1200, dtype=np.float32)
    model = parse_model("g (float[2, 1200] x) => (float[2, 1000] y) { y = MatMul(x, w) }", weights={"w": weights})
    engines = [fusile.compile(model) for _ in range(2)]
    [entry] = folder.glob("*.code")
    assert str(entry) in Path("/proc/self/maps").read_text() and len(compilations) == 1
    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.unlink()
    entry.write_bytes(damaged)
    entry.chmod(0o600)
    for engine in (*engines, fusile.compile(model)):
        assert_same(engine.run({"x": x}), [weights[:2]], 0)
    assert len(compilations) == 2

"""What a compile shows and logs."""

import logging
import re
import sys

import numpy as np
import onnx
import pytest

import fusile
from fusile import progress
from fusile.compat import onnxruntime
from tests.oracle import parse_model

MODEL = parse_model("g (float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }")


@pytest.fixture
def path(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def terminal(monkeypatch):
    """One on which every compile counts as long."""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(progress, "_DRAW_EVERY", 0)


@pytest.mark.parametrize("start", [fusile.compile, onnxruntime.InferenceSession])
def test_a_terminal_shows_each_stage(start, path, terminal, capsys):
    start(path)
    out, err = capsys.readouterr()
    stages = re.findall(r"Fusile is compiling model.onnx \(\d+ s\): (\w+)", err)
    assert list(dict.fromkeys(stages)) == ["importing", "running", "writing", "generating"]
    assert out == "" and err.endswith("\x1b[2K")  # the line is erased


def test_a_variant_shows_too(path, terminal, capsys):
    engine = fusile.compile(path)
    for z, compiles in ((np.ones(3, "f"), False), (np.ones(1, "f"), True), (np.ones(1, "f"), False)):
        capsys.readouterr()
        engine.run({"x": np.ones(3, "f"), "z": z})
        assert ("compiling a variant" in capsys.readouterr().err) == compiles


def test_the_programs_streams_are_left_alone(terminal):
    before = sys.stdout, sys.stderr
    with progress.reported("work"):
        progress.report("stage")
        assert (sys.stdout, sys.stderr) == before


def test_a_failure_gives_the_terminal_back(terminal, capsys):
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), progress.reported("work"):
            progress.report("stage")
            raise KeyboardInterrupt
        assert "\x1b[?25h" in capsys.readouterr().err  # the cursor is shown again


def test_it_is_drawn_only_if_wanted_and_worthwhile(path, terminal, monkeypatch, caplog, capsys):
    with caplog.at_level(logging.WARNING, "fusile"):
        fusile.compile(path)
    monkeypatch.setattr(progress, "PATIENCE", 1e6)
    fusile.compile(path)
    assert capsys.readouterr() == ("", "")


def test_elsewhere_it_is_logged_and_a_start_from_the_cache_is_silent(path, terminal, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    with caplog.at_level(logging.INFO, "fusile"):
        fusile.compile(path)
        first, *_, last = caplog.messages
        caplog.clear()
        fusile.compile(path)
    assert first == "Fusile is compiling model.onnx: importing Add node 'y'"
    assert re.fullmatch(r"Fusile is compiling model.onnx: done in [\d.]+ s", last)
    assert not caplog.messages and capsys.readouterr() == ("", "")

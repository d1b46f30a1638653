"""Packages with their real models answer on Fusile as on ONNX Runtime. `make test-applications` runs this."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks import applications
from tests.oracle import assert_same


@pytest.fixture
def on_both(tmp_path):
    def run(name):
        (folder := Path(os.environ.get("ZOO", "zoo"), "applications")).mkdir(parents=True, exist_ok=True)
        applications.prepare(folder, name)
        ours, theirs = applications.run(folder, name, fusile_cache=tmp_path), applications.run(folder, name)
        assert (ours.engine, theirs.engine) == ("fusile.compat.onnxruntime", "onnxruntime")
        return ours, theirs

    return run


@pytest.mark.parametrize(("name", "expected"), [("smollm2", "Paris"), ("magika", "python"), ("rapidocr", "the")])
def test_the_text_is_the_same(on_both, name, expected):
    ours, theirs = on_both(name)
    assert ours.answer == theirs.answer
    assert expected in str(ours.answer)


def test_a_merged_decoder_compiles_once_and_hears_the_same(on_both):
    ours, theirs = on_both("whisper")
    assert ours.answer == theirs.answer
    assert "brown fox jumps" in ours.answer
    assert "compiling decoder_model_merged.onnx" in ours.log
    assert "compiling a variant" not in ours.log


@pytest.mark.xdist_group("minilm")  # one export serves both
@pytest.mark.parametrize("name", ["sentence_transformers", "fastembed"])
def test_the_embeddings_are_the_same(on_both, name):
    ours, theirs = (np.float32(each.answer) for each in on_both(name))
    assert ours.shape == (32, 384)
    assert_same(ours, theirs, 1e-4)


def test_the_sound_is_the_same(on_both):
    ours, theirs = (np.float32(each.answer) for each in on_both("piper"))
    assert len(ours) == len(theirs) > 22050
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)

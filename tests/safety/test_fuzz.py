"""Damaged models and programs end in a result or a FusileError. Set FUZZ_ROUNDS for a longer search."""

import os
import re
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest

import fusile
from fusile import FusileError
from fusile.ir import capacity
from fusile.targets import Options, cpu
from tests.mutations import mutated_bytes, mutated_model, mutated_text
from tests.oracle import node_model
from tests.programs import program

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.onnxtxt"))


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(capacity, "memory_limit", lambda: 1 << 26)


def load(path):
    """Damage can make a loop endless, so a model with one gets no feeds, and is only compiled."""
    text, arrays = path.read_text("utf-8"), np.load(path.with_suffix(".npz"))
    feeds = {key.removeprefix("in:"): arrays[key] for key in arrays if key.startswith("in:")}
    return onnx.parser.parse_model(text), None if "Loop" in text else feeds


@pytest.fixture(scope="module")
def cases():
    return list(map(load, CASES))


def fuzz(cases, damage, target, rounds=ROUNDS):
    """Both outcomes must be common, or the damage would be too slight or too gross to find anything."""
    survivors = 0
    for seed in range(rounds):
        random = Random(seed)
        model, feeds = random.choice(cases)
        try:
            engine = fusile.compile(damage(model, random), target, threads=1)
            if feeds is not None:
                engine.run({name: feeds.get(name) for name, _ in engine.inputs})
            survivors += 1
        except FusileError:
            pass
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert 0.02 < survivors / rounds < 0.9


def test_damaged_fields(cases, target):
    fuzz(cases, mutated_model, target, ROUNDS if target == "ref" else ROUNDS // 12)


def test_damaged_bytes(cases):
    fuzz(cases, lambda model, random: mutated_bytes(model.SerializeToString(), random), "ref")


@pytest.mark.parametrize("lowered", [False, True], ids=["imported", "lowered"])
def test_damaged_texts(cases, lowered):
    texts = []
    for model, feeds in cases:
        parsed = fusile.parse_onnx(model)
        fusile.passes.run_passes(parsed.main, cpu.Target(Options()).passes() if lowered else [])
        texts.append((re.sub(r"  #.*", "", parsed.to_text()), feeds))
    fuzz(texts, lambda text, random: fusile.Program.from_text(mutated_text(text, random)), "ref")


X = {"x": np.ones((2, 3), np.float32)}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (node_model("Softmax", X, axis="last"), "'axis' cannot be 'last'"),
        (node_model("Transpose", X, perm=[1.0, 0.0]), "'perm' cannot be"),
        (node_model("Add", X, inputs=["x", ""]), "is missing"),
        (node_model("Neg", X).SerializeToString().replace(b"Neg", b"N\xffg"), "is not text"),
        (node_model("Celery", X, opset=2**40), "lacks: Celery"),
    ],
    ids=["string for int", "floats for ints", "operand left out", "not UTF-8", "huge opset"],
)
def test_damage_that_the_search_found(model, message):
    with pytest.raises(FusileError, match=message):
        fusile.compile(model)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("literal(f32[n](1, 2))", "fixed sizes"),
        ("reduce_sum(x, axes=[n])", "'axes' cannot be"),
        ("fused(x, body=wide)", "sizes 2 and 9"),
        ("element(branch(c, x, x, then=same, otherwise=same, result=TupleShape(f32[999])), index=0)", r"\b2\b.*999"),
        ("element(branch(c, c, c, then=same, otherwise=same, result=TupleShape(f32[2])), index=0)", "its body takes"),
    ],
)
def test_a_text_cannot_make_a_kernel_read_past_its_operand(statement, message, target):
    bodies = "same(p: f32[2]):\n return neg(p)\nwide(p: f32[9]):\n return neg(p)\n"
    with pytest.raises(FusileError, match=message):
        source = program(f"{bodies}main(x: f32[2], c: bool[()]):\n return exp({statement})")
        fusile.compile(source, target).run({"x": [1, 2], "c": True})

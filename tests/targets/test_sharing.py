"""Kernels that differ only in sizes share their code."""

import numpy as np
import pytest

from fusile import FusileError
from fusile.targets.cpu.runtime import generation
from tests.oracle import assert_same
from tests.programs import compile_for, program, random_feeds

FAMILIES = {
    "gathers": ("t{n}: f32[{n}, 4]", "gather(t{n}, rows, axis=0)"),
    "chains": ("t{n}: f32[{n}, 16]", "exp(neg(t{n}))"),
    "sums": ("t{n}: f32[{n}, 32]", "reduce_sum(t{n}, axes=[1])"),
}


def functions_of(monkeypatch, family, lengths):
    parameters, results = (", ".join(text.format(n=n) for n in lengths) for text in FAMILIES[family])
    source, compiled = program(f"main(rows: i64[5], {parameters}):\n return {results}"), []
    compile_all = generation.compile_all
    monkeypatch.setattr(
        generation, "compile_all", lambda codes, *rest: compiled.extend(codes) or compile_all(codes, *rest)
    )
    engine, feeds = compile_for(source), random_feeds(source)
    assert_same(engine.run(feeds), source.evaluate(feeds))
    return engine, feeds, len(compiled)


@pytest.mark.parametrize("family", FAMILIES)
def test_more_lengths_make_no_more_functions(monkeypatch, family):
    few, many = (functions_of(monkeypatch, family, range(10, 10 + count))[2] for count in (8, 24))
    assert many == few


def test_a_shared_gather_checks_each_table_against_its_own_length(monkeypatch):
    engine, feeds, _ = functions_of(monkeypatch, "gathers", range(20, 8, -1))
    engine.run(feeds | {"rows": np.full(5, 8)})
    with pytest.raises(FusileError, match="index 9 is outside"):
        engine.run(feeds | {"rows": np.full(5, 9)})

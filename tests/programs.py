"""Helpers for tests that build programs from text."""

from dataclasses import replace

import numpy as np

import fusile
from fusile.api import build_engine, open_source
from fusile.ir.dims import value_of
from fusile.ir.dtypes import is_float
from fusile.ir.validate import validate
from fusile.ops.memory import unwrapped
from fusile.passes.rewriting import Rule, rewrite
from fusile.targets import Options, cpu, find_target
from fusile.targets.cpu.codegen.isa import host_isa
from tests.oracle import assert_same

# LLVM splits or widens vectors to fit the host, so the tile shapes of AVX-512 and NEON run anywhere.
WIDTHS = {
    "4 lanes": replace(host_isa(), vector_bytes=16, registers=32),
    "8 lanes": replace(host_isa(), vector_bytes=32, registers=16),
    "16 lanes": replace(host_isa(), vector_bytes=64, registers=32),
}


def program(text):
    return fusile.Program.from_text(text)


def names(source):
    return [instruction.op.name for instruction in getattr(source, "main", source)]


def random_feeds(source, seed=0, default=3, **sizes):
    """Integers lie in -3..3, so that they also serve as indices."""
    rng, feeds = np.random.default_rng(seed), {}
    for name, shape in source.inputs:
        known = {symbol.name: sizes.get(symbol.name, default) for symbol in shape.symbols}
        dims = [value_of(dim, known) for dim in shape.dims]
        values = rng.standard_normal(dims) if is_float(shape.dtype) else rng.integers(-3, 4, dims)
        feeds[name] = np.asarray(values > 0 if shape.dtype == bool else values).astype(shape.dtype)
    return feeds


def compile_for(source, isa=None, threads=2, target_type=cpu.Target, **options):
    """On the CPU, with the program validated after each pass."""
    return build_engine(open_source(source), target_type(Options(threads, validate=True), isa), **options)


def compile_for_gpu(source, shapes=None, **options):
    return build_engine(open_source(source), find_target("gpu", Options(validate=True, **options)), shapes)


def launched(engine, feeds):
    """The operator of each kernel that a call runs."""
    events = []
    engine._trace(feeds, events.append)
    return [unwrapped(event.instruction.op).name for event in events]


def assert_rewrites(step, before, after):
    """A rule or a pass turns `before` into `after`, and both give the same values."""
    original, changed = program(before), program(before)
    if isinstance(step, Rule):
        rewrite(changed.main, [step])
    else:
        step(changed.main)
    fusile.passes.eliminate_dead_code(changed.main)
    validate(changed.main)
    assert changed == program(after), f"got\n{changed}"
    feeds = random_feeds(original)
    assert_same(changed.evaluate(feeds), original.evaluate(feeds))


def assert_leaves_alone(step, text):
    assert_rewrites(step, text, text)

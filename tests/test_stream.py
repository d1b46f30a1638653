import numpy as np
import pytest

import fusile
from fusile import Dim, FusileError
from tests.oracle import assert_same, parse_model
from tests.programs import program

DECODER = parse_model(
    """g (int64[n] ids, float[2, past, 4] keys, float[4] total)
    => (float[2, all, 4] present, float[2, n, all] y, float[4] sum)
    <int64[2] both = {0, 1}> {
        fresh = Gather<axis = 1>(table, ids)
        present = Concat<axis = 1>(keys, fresh)
        turned = Transpose<perm = [0, 2, 1]>(present)
        y = MatMul(fresh, turned)
        old = ReduceSum<keepdims = 0>(keys, both)
        sum = Add(total, old)
    }""",
    weights={"table": np.random.default_rng(0).standard_normal((2, 9, 4), np.float32)},
)
PAIRS = {"present": "keys", "sum": "total"}
EMPTY = {"keys": np.zeros((2, 0, 4), np.float32), "total": np.zeros(4, np.float32)}


def test_a_stream_gives_what_feeding_back_by_hand_gives(target, rng):
    engine = fusile.compile(DECODER, target)
    stream, state = engine.stream(PAIRS), EMPTY
    for step, count in enumerate([3, 1, 1, 70, 1, 200, 0, 1]):  # twice past the cache's room
        ids = rng.integers(0, 9, count)
        keys, y, total = engine.run({"ids": ids, **state})
        assert_same(stream.run({"ids": ids, **({} if step else EMPTY)}), [y])
        state = {"keys": keys, "total": total}
        assert_same(list(stream.state.values()), [keys, total])
    assert engine.variants == 2


def test_the_history_is_not_copied():
    stream = fusile.compile(DECODER).stream(PAIRS)
    stream.run({"ids": [1, 2], **EMPTY})
    before = stream._carried["keys"]
    stream.run({"ids": [3]})
    assert stream._carried["keys"].shape == (2, 3, 4) and np.shares_memory(before, stream._carried["keys"])


def test_streams_are_independent_and_survive_a_bad_call(target):
    engine = fusile.compile(DECODER, target)
    first, second = engine.stream(PAIRS), engine.stream(PAIRS)
    given = {"keys": np.ones((2, 100, 4), np.float32), "total": EMPTY["total"]}
    first.run({"ids": [1], **EMPTY})
    second.run({"ids": [2], **given})
    with pytest.raises(FusileError, match="index 9"):
        first.run({"ids": [9], **given})
    assert [stream.run({"ids": [3]})[0].shape[-1] for stream in (first, second)] == [2, 102]
    assert (given["keys"] == 1).all() and engine.variants == 2
    first.reset()
    with pytest.raises(FusileError, match="missing input 'keys'"):
        first.run({"ids": [1]})


@pytest.mark.parametrize("pairs", [{"keys": "present"}, {"present": "nothing"}, {"present": "keys", "sum": "keys"}])
def test_bad_pairs_are_refused(pairs):
    with pytest.raises(FusileError, match="Cannot carry"):
        fusile.compile(DECODER, "ref").stream(pairs)


def test_of_inputs_that_are_declared_alike_each_is_held_to_the_signature(target):
    engine = fusile.compile(program("main(x: f32[n], y: f32[n], z: f32[n]):\n return add(x, add(y, z))"), target)
    fine = dict.fromkeys("xyz", np.ones(3, np.float32))
    for wrong, message in [(np.ones(3), "'z' has type"), (np.ones(2, np.float32), "'z' has size 2")]:
        with pytest.raises(FusileError, match=message):
            engine.run({**fine, "z": wrong})
    assert engine.run({**fine, "z": [1, 2, 3]})[0].tolist() == [3, 4, 5]


def test_optimal_sizes_get_code_of_their_own(target):
    source = program("main(x: f32[n]):\n return exp(x)")
    engine = fusile.compile(source, target, shapes={"n": Dim(max=64, optimals=[8, 32])})
    for size, compiled_for in [(8, "8"), (5, "n"), (32, "32"), (8, "8")]:
        events, feeds = [], {"x": np.zeros(size, np.float32)}
        engine._trace(feeds, events.append)
        assert (str(events[0].instruction.shape), engine.run(feeds)[0].sum()) == (f"f32[{compiled_for}]", size)
    assert engine.variants == 3


CELL = program("main(x: f32[n], state: f32[m]):\n s = add(state, reduce_sum(x, axes=[0]))\n return s, neg(s)")


def test_a_stream_of_steady_sizes_still_checks_each_call(target):
    engine, x = fusile.compile(CELL, target), np.ones(2, np.float32)
    stream = engine.stream({engine.outputs[0].name: "state"})
    results = [stream.run({"x": x, "state": np.zeros(1, np.float32)}), stream.run({"x": x}), stream.run({"x": x[:1]})]
    for wrong, message in [({"x": np.ones(1)}, "has type"), ({"y": x[:1]}, "'y'"), ({}, "missing input 'x'")]:
        with pytest.raises(FusileError, match=message):
            stream.run(wrong)
    results += [stream.run({"x": [4]}), stream.run({"x": x, "state": x}), stream.run({"x": x})]
    assert [y.tolist() for [y] in results] == [[-2], [-4], [-5], [-9], [-3, -3], [-5, -5]]

"""Random ONNX models give ONNX Runtime's results. FUZZ_FIRST and FUZZ_ROUNDS choose other seeds, and more."""

import faulthandler
import os
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnx
import pytest

import fusile
from fusile.ops.pointwise import Add
from fusile.targets.cpu.kernels.pointwise import EMITTERS
from fusile.targets.cpu.kernels.writing import write_kernel
from tests.machines import fenced
from tests.oracle import parse_model
from tests.random_models.cases import Case, make_case
from tests.random_models.graph import Graph
from tests.random_models.trial import PLAIN_OPTIONS, failure_of, in_child, shrunk

FIRST, ROUNDS = int(os.environ.get("FUZZ_FIRST", "0")), int(os.environ.get("FUZZ_ROUNDS", "16"))


@pytest.fixture(autouse=True, scope="module")
def _children_need_import_nothing():
    fusile.compile(parse_model("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }"), threads=1)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
def test_a_random_model(seed):
    if not (case := make_case(seed, "cpu")):
        pytest.skip("ONNX Runtime took none of its nodes")
    if failure := failure_of(case):
        case, failure = shrunk(case, failure)
        graph = onnx.helper.printable_graph(case.model.graph)
        pytest.fail(f"{failure.kind.__name__}: {failure.text}\n{case.options}\n{graph}", pytrace=False)


def test_a_wrong_kernel_is_found_and_its_case_shrunk(monkeypatch):
    g = Graph(1)
    x = g.op("Relu", g.input([3, 4]))
    y = g.op("Neg", g.op("Add", x, g.input([4])))
    case = Case(g, [x, y], g.live, PLAIN_OPTIONS | {"target": "cpu", "threads": 2})
    assert failure_of(case) is None
    monkeypatch.setitem(EMITTERS, Add, lambda a, b: a + b * 1.001)
    write_kernel.cache_clear()
    case, _ = shrunk(case, failure_of(case))
    assert [step.node.op_type for step in case.steps] == ["Add"]
    assert case.options["threads"] == 1


def test_a_read_past_a_fenced_array_ends_the_process():
    def read(count):
        faulthandler.disable()
        return np.lib.stride_tricks.as_strided(fenced(np.ones(5, np.uint8)), [count]).sum()

    assert in_child(read, 5) == 5
    with pytest.raises(BrokenProcessPool):
        in_child(read, 6)

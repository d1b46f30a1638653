"""Each importer against eager mode, on the samples of the OpInfo entry that docs/pytorch-operators.md names."""

import operator
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from fusile.frontends.torch.registry import IMPORTERS, Importer
from scripts.pytorch_table import short
from tests.pytorch.eager import assert_like_eager
from tests.pytorch.samples import checked, samples

TABLE = (Path(__file__).parents[2] / "docs" / "pytorch-operators.md").read_text("utf-8").partition("## Importers")[2]
ENTRIES = defaultdict(set)
for _operator, _entry in re.findall(r"^\| `(.+?)` \| `?(.*?)`? \|$", TABLE, re.MULTILINE):
    ENTRIES[_entry].add(_operator)
WITHOUT_ENTRY = ENTRIES.pop("")
# By eager mode. Fusile rounds once, so it is held to eager mode's result in float32.
ROUNDED_AT_EACH_STEP = {"_unsafe_masked_index_put_accumulate", "grid_sampler_2d", "grid_sampler_3d"}


def test_the_table_is_current():
    """`make docs` mends a failure."""
    assert WITHOUT_ENTRY.union(*ENTRIES.values()) == set(map(short, IMPORTERS))
    assert CASES.keys() >= WITHOUT_ENTRY


@pytest.mark.parametrize("name", ENTRIES)
def test_samples(name):
    """The first is compiled for the CPU. Other tests hold its kernels to `ref`, which is quicker."""
    outcomes = [checked(name, sample, "ref" if at else "cpu") for at, sample in enumerate(samples(name))]
    assert {short(op) for each in outcomes if not each.left_to_pytorch for op in each.operators} >= ENTRIES[name]
    if name != "topk":  # coarse types have equal elements, and which of those it picks is left open
        for sample in samples(name, [torch.bfloat16], 1):
            checked(name, sample, widened=name in ROUNDED_AT_EACH_STEP)
        for sample in samples(name, [torch.int32], 1):
            checked(name, sample)


def whole(*dims, limit=5):
    return torch.randint(limit, dims)


def first_of(function):
    return lambda *arguments: function(*arguments)[0]


def recurrent(layer, gates, x, states=1):
    parameters = [torch.randn(gates * 2, *columns) for columns in ([x.shape[2]], [2], [], [])]
    start = [torch.randn(1, x.shape[1], 2) for _ in range(states)]

    def call(x, start, parameters):
        return layer(x, start if states > 1 else start[0], parameters, True, 1, 0.0, False, False, False)

    return call, x, start, parameters


aten = torch.ops.aten
# By operator, what gives a function and its arguments.
CASES = {
    "__lshift__.Scalar": lambda x: (operator.lshift, whole(9) - 2, 3),
    "__lshift__.Tensor": lambda x: (operator.lshift, whole(9) - 2, whole(9)),
    "__rshift__.Scalar": lambda x: (operator.rshift, whole(9, limit=99) - 50, 3),
    "__rshift__.Tensor": lambda x: (operator.rshift, whole(9, limit=99) - 50, whole(9)),
    "_adaptive_avg_pool2d": lambda x: (aten._adaptive_avg_pool2d, x, [3, 2]),
    "_adaptive_avg_pool3d": lambda x: (aten._adaptive_avg_pool3d, x, [2, 3, 2]),
    "_assert_async.msg": lambda x: (functional.one_hot, whole(9), 5),
    "_batch_norm_no_update": lambda x: (
        first_of(aten._batch_norm_no_update),
        x,
        *torch.rand(4, 3),
        0.1,
        0.01,
    ),
    "_embedding_bag": lambda x: (
        first_of(aten._embedding_bag),
        x[0, 0],
        whole(7, limit=4),
        whole(1, limit=1),
    ),
    "_local_scalar_dense": lambda x: (lambda x: (torch.ones((x > 0).sum().item()), x[0, 0, 0, :1].item()), x),
    "_native_batch_norm_legit.no_stats": lambda x: (functional.instance_norm, x),
    "_upsample_bicubic2d_aa.vec": lambda x: (partial(functional.interpolate, mode="bicubic", antialias=True), x, 3),
    "_upsample_nearest_exact1d.vec": lambda x: (partial(functional.interpolate, mode="nearest-exact"), x[0], 7),
    "_upsample_bilinear2d_aa.vec": lambda x: (partial(functional.interpolate, mode="bilinear", antialias=True), x, 3),
    "adaptive_max_pool2d": lambda x: (functional.adaptive_max_pool2d, x, [3, 2]),
    "adaptive_max_pool3d": lambda x: (functional.adaptive_max_pool3d, x, [2, 3, 2]),
    "all": lambda x: (torch.all, x > -9),
    "any": lambda x: (torch.any, x > 1),
    "bitwise_and.Scalar": lambda x: (operator.and_, whole(9) - 2, 6),
    "bitwise_or.Scalar": lambda x: (operator.or_, whole(9) - 2, 6),
    "bitwise_xor.Scalar": lambda x: (operator.xor, whole(9) - 2, 6),
    "clamp_max": lambda x: (torch.clamp_max, x, 0.5),
    "col2im": lambda x: (functional.fold, torch.randn(2, 12, 12), (4, 5), 2),
    "copysign.Scalar": lambda x: (torch.copysign, x, -0.0),
    "div.Scalar_mode": lambda x: (partial(aten.div.Scalar_mode, rounding_mode="floor"), x, -0.3),
    "fill.Tensor": lambda x: (aten.fill.Tensor, x, torch.tensor(3)),
    "gru.input": lambda x: recurrent(torch.gru, 3, x[0]),
    "lstm.input": lambda x: recurrent(torch.lstm, 4, x[0], states=2),
    "remainder.Scalar_Tensor": lambda x: (torch.remainder, 2, x),
    "rnn_relu.input": lambda x: recurrent(torch.rnn_relu, 1, x[0]),
    "rnn_tanh.input": lambda x: recurrent(torch.rnn_tanh, 1, x[0]),
    "scatter.value": lambda x: (torch.scatter, x, 3, whole(2, 2, 2, 2), 7.0),
    "scatter.value_reduce": lambda x: (partial(torch.scatter, reduce="add"), x, 3, whole(2, 2, 2, 2), 7.0),
    "view.dtype": lambda x: (lambda x: x.view(torch.int32) + 1, x),
    "prims.convert_element_type": lambda x: (torch.ops.prims.convert_element_type, x, torch.float64),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_without_an_entry(name, monkeypatch, engines):
    reached, call = set(), Importer.__call__
    monkeypatch.setattr(Importer, "__call__", lambda *job: reached.add(short(job[1].node.target)) or call(*job))
    assert_like_eager(*CASES[name](torch.randn(2, 3, 4, 5)))
    assert name in reached and [each.host_steps for each in engines] == [[]]

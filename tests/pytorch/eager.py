"""Holding `torch.compile` to what eager PyTorch does."""

import copy
from itertools import combinations

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, **settings):
    return torch.compile(function, backend="fusile", **{"fullgraph": True, **settings})


def assert_close(actual, expected, **settings):
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, **settings})


def _layouts(tensors):
    """The strides that matter, and which tensors share memory."""
    strides = [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in tensors if x.numel()]
    return strides, [a.untyped_storage() is b.untyped_storage() for a, b in combinations(tensors, 2)]


def assert_like_eager(function, *arguments, ours=None, **tolerances):
    """In the results, in what becomes of the arguments, and in the types, strides and aliases of both."""
    outcomes = []
    for each in (compiled(function) if ours is None else ours, function):
        given = copy.deepcopy(arguments)
        torch.manual_seed(0)
        outcomes.append([x for x in tree_leaves((each(*given), given)) if isinstance(x, torch.Tensor | int | float)])
    assert_close(*outcomes, **tolerances)
    actual, expected = (_layouts(list(filter(torch.is_tensor, each))) for each in outcomes)
    assert actual == expected

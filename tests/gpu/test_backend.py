"""The back end of `torch.compile`, with tensors on the device."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from fusile.compat._dynamo import backend, boundary
from fusile.targets import find_target
from tests.pytorch.eager import assert_like_eager


@pytest.fixture(autouse=True)
def _on_the_device(place, monkeypatch):
    """Under the interpreter, PyTorch calls the device's memory the CPU's."""
    torch.compiler.reset()
    if place == "cpu":
        monkeypatch.setattr(boundary, "find_target", lambda _, o: find_target("gpu", replace(o, offload_copy=False)))
        monkeypatch.setattr(boundary, "_fed", lambda argument: argument)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_are_eagers(layout, place):
    module = nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU()).to(place).requires_grad_(False)

    def function(x):
        y = module(x)
        x.mul_(2)
        return y, y[1], torch.lgamma(x).sum(0).mT * 2

    x = torch.rand(2, 4, 3, 5, device=place).to(memory_format=layout)
    ours = torch.compile(function, backend=backend, fullgraph=True)
    for _ in range(2):
        assert_like_eager(function, x, ours=ours, atol=1e-2)  # PyTorch convolves in tf32
        module[0].weight.add_(1)

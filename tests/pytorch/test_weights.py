"""Parameters and buffers are literals, and yet a call sees what they hold now."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fusile.compat._dynamo.watch import Watch
from tests.pytorch.eager import assert_close, assert_like_eager, compiled


def network():
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).eval()
    module[1].running_mean.normal_()
    return module


@pytest.fixture
def x():
    return torch.randn(1, 8, 6, 6)


def test_weights_are_folded_and_packed(engines, x):
    assert_like_eager(network(), x)
    [engine] = engines
    program = str(engine._variants.recent[0].executable.module)
    assert len(engine.inputs) == 1 and "sqrt" not in program
    assert any(f"{kind}_convolution" in program for kind in ("packed", "crossed", "winograd"))


CHANGES = {
    "load_state_dict": lambda module: module.load_state_dict(network().state_dict()),
    "assigning load_state_dict": lambda module: module.load_state_dict(network().state_dict(), assign=True),
    "in place": lambda module: module[0].weight[3].mul_(-2),
    "a buffer": lambda module: module[1].running_var.add_(1),
    "a part, through data": lambda module: module[0].weight.data[5, 2].add_(3),
    "a part, through NumPy": lambda module: np.put(module[0].weight.detach().numpy(), range(300, 380), 3),
    "new data": lambda module: setattr(module[0].weight, "data", torch.randn(16, 8, 3, 3)),
    "a new parameter": lambda module: setattr(module[0], "bias", nn.Parameter(torch.randn(16))),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_seen(name, mode, x):
    with mode():
        module = network()
        ours = compiled(module)
        before = ours(x)
        CHANGES[name](module)
        assert not torch.allclose(module(x), before)
        assert_close(ours(x), module(x))


def test_reading_weights_compiles_nothing(engines, x, tmp_path):
    module = network()
    ours = compiled(module)
    ours(x)
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    module.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert_like_eager(module, x, ours=ours)
    assert len(engines) == 1


def test_instances_keep_their_own_weights(engines, x):
    modules = [network(), network()]
    for module, ours in [(each, compiled(each)) for each in modules] * 2:
        assert_close(ours(x), module(x))
    assert len(engines) == 2


def test_an_engine_goes_with_its_module(engines, x):
    module = network()
    compiled(module)(x)
    engine = weakref.ref(engines.pop())
    del module
    gc.collect()
    assert engine() is None


def test_a_weight_that_keeps_changing_becomes_an_input(engines, x):
    module = network()
    ours = compiled(module)
    for _ in range(10):
        module[0].bias.add_(1)
        assert_close(ours(x), module(x))
    assert [len(engine.inputs) for engine in engines] == [1, 1, 1, 2]


def test_a_module_may_change_its_own_buffers(engines, x):
    module = network().train()
    twin, ours = copy.deepcopy(module), compiled(module)
    for _ in range(3):
        assert_close(ours(x), twin(x))
    assert_close(module.state_dict(), twin.state_dict())
    assert len(engines) == 1


def test_the_cache_tells_weights_apart(tmp_path, monkeypatch, compilations, x):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    first = network()
    other = copy.deepcopy(first)
    other[0].weight[7, 3] += 1
    for module in (first, other, copy.deepcopy(first)):
        assert_like_eager(module, x)
    assert len(compilations) == 2


@pytest.mark.parametrize("seed", range(20))
def test_each_watch_finds_exactly_what_has_changed(seed):
    choose = random.Random(seed).choice
    tensors = [torch.randn(500), torch.randn(40, 40)[3:, ::2], torch.randn(30, 30).T, torch.randn(())]
    watches = [(Watch(tensors), copy.deepcopy(tensors)) for _ in range(3)]
    for _ in range(40):
        data = choose(tensors).data
        data[tuple(choose(range(size)) for size in data.shape)] += choose([0, 0, 1])
        watch, originals = watches[at := choose(range(3))]
        changed = [place for place, pair in enumerate(zip(tensors, originals, strict=True)) if not torch.equal(*pair)]
        assert watch.changed(tensors) == changed
        if changed:
            watches[at] = Watch(tensors), copy.deepcopy(tensors)


def test_memory_that_cannot_be_sealed_is_still_watched():
    array = np.zeros(1000)
    tensors = [torch.from_numpy(array)]
    watch = Watch(tensors)
    assert watch.changed(tensors) == []
    tensors[0][400] = 1
    assert watch.changed(tensors) == [0]
    watch = Watch(tensors)
    array += 1
    assert watch.changed(tensors) == [0]

#!/usr/bin/env python3
"""One step of race_gpu.py: start some engines on one model, time them in turns, and write the figures as JSON.

The models are built from their configurations, with seeded weights, and run in fp16. A time is the median latency of
a call from tensors on the device to tensors on the device, with the wait for its result.
"""

import argparse
import copy
import io
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
import torch._inductor.config
import transformers as hf

import fusile
from fusile.targets.gpu.codegen.jit import is_interpreting

PLACE = "cpu" if is_interpreting() else "cuda"
ROUNDS, CALLS = (1, 1) if is_interpreting() else (15, 20)

Feeds = dict[str, torch.Tensor]


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def resnet(batch: int, side: int = 224, **sizes: object) -> tuple[torch.nn.Module, Feeds]:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        if isinstance(layer, hf.models.resnet.modeling_resnet.ResNetBottleNeckLayer):
            layer.layer[-1].normalization.weight.fill_(0.2)  # as after training; at 1, the net magnifies rounding
    model.train()(torch.randn(4, 3, side, side))  # gives batch norm real statistics
    return model, {"pixel_values": torch.randn(batch, 3, side, side)}


def bert(batch: int, length: int = 128, **sizes: object) -> tuple[torch.nn.Module, Feeds]:
    """The last eighth of each sequence is padding."""
    config = hf.BertConfig(**sizes)
    model = hf.BertModel(config, add_pooling_layer=False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.02)  # they start at zero, which an exporter would merge or drop
    mask = (torch.arange(length) < length - length // 8).long().repeat(batch, 1)
    return model, {"input_ids": torch.randint(config.vocab_size, (batch, length)), "attention_mask": mask}


MODELS = {
    "resnet50": resnet,
    "bert_base": bert,
    "tiny_resnet": partial(resnet, side=16, embedding_size=16, hidden_sizes=[32], depths=[1]),
    "tiny_bert": partial(bert, length=16, hidden_size=48, intermediate_size=64, num_hidden_layers=1),
}


def build(name: str, batch: int) -> tuple[torch.nn.Module, Feeds, bytes]:
    torch.manual_seed(0)
    inner, feeds = MODELS[name](batch)
    model, exported = FirstOutput(inner, list(feeds)).eval(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (*feeds.values(),), exported, input_names=[*feeds], dynamo=False, opset_version=17)
    return model, feeds, exported.getvalue()


def latencies(engines: dict[str, Callable[[], torch.Tensor]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, run in engines.items():
            for _ in range(CALLS):
                began = time.perf_counter()
                run()
                torch.get_device_module(PLACE).synchronize()
                samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken) for name, taken in samples.items()}


def race(name: str, batch: int, labels: list[str]) -> dict[str, dict[str, float]]:
    model, feeds, exported = build(name, batch)
    feeds = {key: value.to(PLACE) for key, value in feeds.items()}
    exact = model.to(PLACE)(*feeds.values())
    half = copy.deepcopy(model).to(torch.float16, memory_format=torch.channels_last)
    halves = [x.to(torch.float16, memory_format=torch.channels_last) if x.ndim == 4 else x for x in feeds.values()]

    def ours(tune: bool) -> Callable[[], torch.Tensor]:
        engine = fusile.compile(exported, "gpu", precision="fp16", offload_copy=False, tune=tune)
        return lambda: engine.run(feeds)[0]

    def theirs(module: Callable[..., torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: module(*halves)

    makers = {
        "eager": lambda: theirs(half),
        "torch.compile": lambda: theirs(torch.compile(half, mode="max-autotune", dynamic=False)),
        "fusile": lambda: ours(tune=False),
        "fusile, tuned": lambda: ours(tune=True),
    }
    engines, starts, errors = {}, {}, {}
    for label in labels:
        began, engines[label] = time.perf_counter(), makers[label]()
        for _ in range(4):  # graphs are captured in the second call or the third
            errors[label] = ((engines[label]().float() - exact).norm() / exact.norm()).item()
        starts[label] = time.perf_counter() - began
    seconds = latencies(engines)
    return {label: {"seconds": seconds[label], "error": errors[label], "start": starts[label]} for label in labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("batch", type=int)
    parser.add_argument("engines", nargs="+")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # float32 is the reference
    torch._inductor.config.freezing = True  # lets it fold batch norms and merge weights, as Fusile does
    arguments.output.write_text(json.dumps(race(arguments.model, arguments.batch, arguments.engines)))


if __name__ == "__main__":
    main()

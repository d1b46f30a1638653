#!/usr/bin/env python3
"""Check the GPU target on the card at hand, and then race it against PyTorch. Needs no network.

    pip install '.[gpu,dev]' transformers
    python benchmarks/race_gpu.py [--no-checks] [MODEL:BATCH ...]

The models are built from their configurations, with seeded weights, and run in fp16. A time is the median latency of
a call from tensors on the device to tensors on the device, with the wait for its result. The engines take turns.
"""

import argparse
import copy
import io
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
import torch._inductor.config
import transformers as hf

import fusile

CHECKS = ["tests/gpu", "tests/targets/test_operators.py", "--ignore", "tests/gpu/test_compilation.py"]
GOALS = {1: 1.2, 32: 0.9}  # times the speed of torch.compile
SEQUENCE, ROUNDS, CALLS = 128, 15, 20

Feeds = dict[str, torch.Tensor]


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def resnet50(batch: int) -> tuple[torch.nn.Module, Feeds]:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
        if isinstance(layer, hf.models.resnet.modeling_resnet.ResNetBottleNeckLayer):
            layer.layer[-1].normalization.weight.fill_(0.2)  # as after training; at 1, the net magnifies rounding
    model.train()(torch.randn(4, 3, 224, 224))  # gives batch norm real statistics
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def bert_base(batch: int) -> tuple[torch.nn.Module, Feeds]:
    """The last eighth of each sequence is padding."""
    config = hf.BertConfig()
    model = hf.BertModel(config, add_pooling_layer=False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.02)  # they start at zero, which an exporter would merge or drop
    mask = (torch.arange(SEQUENCE) < SEQUENCE - SEQUENCE // 8).long().repeat(batch, 1)
    return model, {"input_ids": torch.randint(config.vocab_size, (batch, SEQUENCE)), "attention_mask": mask}


MODELS = {"resnet50": resnet50, "bert_base": bert_base}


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
                torch.cuda.synchronize()
                samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken) for name, taken in samples.items()}


def race(name: str, batch: int) -> bool:
    model, feeds, exported = build(name, batch)
    feeds = {key: value.cuda() for key, value in feeds.items()}
    exact = model.cuda()(*feeds.values())
    half = copy.deepcopy(model).to(torch.float16, memory_format=torch.channels_last)
    halves = [x.to(torch.float16, memory_format=torch.channels_last) if x.ndim == 4 else x for x in feeds.values()]

    def ours(tune: bool) -> Callable[[], torch.Tensor]:
        engine = fusile.compile(exported, "gpu", precision="fp16", offload_copy=False, tune=tune)
        return lambda: engine.run(feeds)[0]

    def theirs(module: Callable[..., torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: module(*halves)

    torch.compiler.reset()
    makers = {
        "eager": lambda: theirs(half),
        "torch.compile": lambda: theirs(torch.compile(half, mode="max-autotune", dynamic=False)),
        "fusile": lambda: ours(tune=False),
        "fusile, tuned": lambda: ours(tune=True),
    }
    engines, starts, errors = {}, {}, {}
    for label, make in makers.items():
        began, engines[label] = time.perf_counter(), make()
        for _ in range(4):  # graphs are captured in the second call or the third
            errors[label] = ((engines[label]().float() - exact).norm() / exact.norm()).item()
        starts[label] = time.perf_counter() - began
    seconds = latencies(engines)
    for label, taken in seconds.items():
        figures = (
            f"{taken * 1e3:7.3f} {seconds['torch.compile'] / taken:6.2f} {errors[label]:8.1e} {starts[label]:7.0f}"
        )
        print(f"{name:10} {batch:5} {label:14} {figures}", flush=True)
    right = all(errors[label] < max(2 * errors["eager"], 1e-3) for label in ("fusile", "fusile, tuned"))
    return right and seconds["torch.compile"] / seconds["fusile, tuned"] >= GOALS.get(batch, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*", default=[f"{name}:{batch}" for name in MODELS for batch in GOALS])
    parser.add_argument("--no-checks", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    checks = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "auto",
        "--maxprocesses",
        "12",
        "--suite-target",
        "gpu",
        *CHECKS,
    ]
    if not arguments.no_checks and subprocess.run(checks, cwd=Path(__file__).parent.parent, check=False).returncode:
        return 1
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # float32 is the reference
    torch._inductor.config.freezing = True  # lets it fold batch norms and merge weights, as Fusile does
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'model':10} {'batch':5} {'engine':14} {'ms':>7} {'speed':>6} {'error':>8} {'start s':>7}")
    met = [race(name, int(batch)) for name, batch in (text.split(":") for text in arguments.races)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Check the GPU target on the card at hand, and then race it against PyTorch. Needs no network.

    pip install '.[gpu,dev]' transformers
    python benchmarks/race_gpu.py [--no-checks] [--logs FOLDER] [MODEL:BATCH ...]

First each mechanism is checked alone against `ref`. One that fails is switched off for all that follows: the other
tests, and the races. Each step is a process of its own, which is ended after five minutes. What it had compiled by then
stays in the caches, so a second run gets further.

With TRITON_INTERPRET=1 and the models tiny_resnet and tiny_bert, all this can be rehearsed without a card.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fusile import FusileError
from fusile.targets.gpu.codegen.arch import MECHANISMS, SWITCH
from fusile.targets.gpu.runtime.device import Device

ROOT = Path(__file__).resolve().parent.parent
STEP_SECONDS = 300
GOALS = {1: 1.3, 32: 1.0}  # times the speed of torch.compile, by the batch size
RIVAL, OURS = "torch.compile", ("fusile", "fusile, tuned")
ENGINES = ("eager", RIVAL, *OURS)
PYTEST = ("-m", "pytest", "-q", "--suite-target", "gpu")
WORKERS = ("-n", "auto", "--maxprocesses", "12")


class Outcome(NamedTuple):
    passed: bool
    seconds: float
    summary: str


@dataclass
class Steps:
    logs: Path
    off: set[str]

    def run(self, name: str, *arguments: str) -> Outcome:
        log, began = self.logs / f"{name}.log", time.perf_counter()
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | {SWITCH: ",".join(self.off)},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            status = process.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            return Outcome(False, STEP_SECONDS, f"FAILED: out of time; see {log}")
        finally:
            if process.returncode is None:  # with its workers, which hold the card too
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        summary = f"FAILED with status {status}: {last[:100]}; see {log}" if status else last
        return Outcome(not status, time.perf_counter() - began, summary)

    def check(self, name: str, *tests: str) -> bool:
        outcome = self.run(name, *PYTEST, *tests)
        print(f"{name:24} {outcome.seconds:4.0f}  {outcome.summary}", flush=True)
        return outcome.passed

    def figures(self, model: str, batch: int, *engines: str) -> dict[str, dict[str, float]]:
        """Empty if the step fails."""
        name = f"{model}-{batch}-{engines[0].replace(', ', '-') if len(engines) == 1 else 'race'}"
        output = self.logs / f"{name}.json"
        outcome = self.run(name, "benchmarks/time_gpu.py", str(output), model, str(batch), *engines)
        if not outcome.passed:
            print(f"{model:11} {batch:5} {' and '.join(engines):14} {outcome.summary}", flush=True)
        return json.loads(output.read_text()) if outcome.passed else {}


def check_mechanisms(steps: Steps) -> bool:
    """Switches off those that fail. If the plain kernels fail, the others cannot be told apart from them."""

    def check(name: str) -> bool:
        return steps.check(f"mechanisms-{name}", f"tests/gpu/test_mechanisms.py::test_mechanisms[{name}]")

    if not check("none"):
        steps.off |= set(MECHANISMS)
        return False
    failed = {name for name in MECHANISMS if not check(name)}
    steps.off |= failed
    return not failed and check("all")


def check_kernels(steps: Steps) -> bool:
    files = [*sorted((ROOT / "tests/gpu").glob("test_*.py")), ROOT / "tests/targets/test_operators.py"]
    wanted = (file for file in files if file.stem not in ("test_compilation", "test_mechanisms"))
    passed = [steps.check(file.stem, *WORKERS, str(file)) for file in wanted]
    return all(passed)


def race(steps: Steps, model: str, batch: int) -> bool:
    """Each engine first starts alone, which fills its caches. Those that did then take turns in one process."""
    alone = {engine: figures for engine in ENGINES for figures in steps.figures(model, batch, engine).values()}
    together = steps.figures(model, batch, *alone) if len(alone) > 1 else alone
    speeds = {
        engine: together[RIVAL]["seconds"] / figures["seconds"] if RIVAL in together else math.nan
        for engine, figures in together.items()
    }
    for engine, figures in together.items():
        cells = f"{figures['seconds'] * 1e3:9.3f} {speeds[engine]:6.2f} {figures['error']:8.1e}"
        print(f"{model:11} {batch:5} {engine:14} {cells} {alone[engine]['start']:7.0f}", flush=True)
    if len(together) < len(ENGINES):
        return False
    right = all(together[engine]["error"] < max(2 * together["eager"]["error"], 1e-3) for engine in OURS)
    fast = speeds[OURS[-1]] >= (goal := GOALS.get(batch, 0))
    verdict = f"results are {'right' if right else 'WRONG'}; the goal of {goal} is {'met' if fast else 'MISSED'}"
    print(f"{model:11} {batch:5} {verdict}", flush=True)
    return right and fast


def contest(text: str) -> tuple[str, int]:
    model, batch = text.split(":")
    return model, int(batch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = [(model, batch) for model in ("resnet50", "bert_base") for batch in GOALS]
    parser.add_argument("races", nargs="*", type=contest, default=usual, metavar="MODEL:BATCH")
    parser.add_argument("--no-checks", action="store_true")
    parser.add_argument("--logs", type=Path, help="a folder for each step's output; by default a new one")
    arguments = parser.parse_args()
    try:
        device = Device()
    except FusileError as error:
        sys.exit(str(error))
    steps = Steps((arguments.logs or Path(tempfile.mkdtemp(prefix="fusile-gpu-"))).resolve(), set(device.arch.off))
    steps.logs.mkdir(parents=True, exist_ok=True)
    print(f"{device.name}, PyTorch {torch.__version__}. Logs are in {steps.logs}")
    passed = []
    if not arguments.no_checks:
        print(f"\n{'check':24} {'s':>4}  result", flush=True)
        passed += [check_mechanisms(steps), check_kernels(steps)]
    print(f"\nSwitched off: {', '.join(sorted(steps.off)) or 'nothing'}")
    print(f"{'model':11} {'batch':5} {'engine':14} {'ms':>9} {'speed':>6} {'error':>8} {'start s':>7}", flush=True)
    passed += [race(steps, model, batch) for model, batch in arguments.races]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Exported libraries beside the engine, as the table in docs/deployment.md.

python -m benchmarks.libraries MODEL.onnx ...

Each model has its inputs beside it, in MODEL.npz. The engine and a C program take turns.
"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import fusile
from fusile.tools.perf import time_runs
from tests.export.library import Library

ROUNDS, SECONDS = 9, 0.3


def row(path: Path) -> str:
    feeds, engine, library = dict(np.load(path.with_suffix(".npz"))), fusile.compile(path), Library(path)
    starts, ours, ratios = [], [], []
    for _ in range(ROUNDS):
        theirs = median(time_runs(engine, feeds, SECONDS))
        time.sleep(0.01)  # the engine's workers fall asleep
        results, start, call = library.measure(feeds, SECONDS, callers=1)
        starts.append(start), ours.append(call), ratios.append(call / theirs)
    same = all(map(np.array_equal, results, engine.run(feeds)))
    sizes = f"{library.code.stat().st_size / 1e3:.0f} kB | {library.weights.stat().st_size / 1e6:.1f} MB"
    times = f"{median(starts) * 1e3:.1f} ms | {median(ours) * 1e3:.2f} ms | {median(ratios):.2f}"
    return f"| {path.stem} | {sizes} | {times} | {'the same bits' if same else 'DIFFERENT'} |"


if __name__ == "__main__":
    print("| Model | Library | Weights | First result | A call | Over the engine's time | Results |")
    print("|---" * 7 + "|")
    for name in sys.argv[1:]:
        print(row(Path(name)), flush=True)

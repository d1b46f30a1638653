"""Measure what a race does not: unseen sizes, crowded cores, idle workers, streams and arenas.

python behaviour.py FOLDER
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import fusile
from fusile.tools.perf import measure


def load(folder, name, **options):
    return fusile.compile(folder / f"{name}.onnx", **options), dict(np.load(folder / f"{name}.npz"))


def milliseconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - began) * 1e3


def shortened(name, feeds, by):
    """The model's inputs at a size that is `by` smaller."""
    if name == "smollm2_decode":
        caches = {key: value[:, :, :-by].copy() for key, value in feeds.items() if value.ndim == 4}
        return {**feeds, **caches, "attention_mask": feeds["attention_mask"][:, :-by].copy()}
    cut = {key: value[:, :-by].copy() for key, value in feeds.items() if value.ndim == 2}
    return {**feeds, **cut, **{key: value - by for key, value in feeds.items() if key == "input_lengths"}}


def unseen_sizes(folder):
    for name in ("minilm", "smollm2_decode", "piper_tts"):
        engine, feeds = load(folder, name)
        engine.run(feeds)
        calls = (shortened(name, feeds, by) for by in range(1, 10))
        times = [[milliseconds(engine.run, call) for _ in range(6)] for call in calls]
        first, later = median(row[0] for row in times), median(median(row[1:]) for row in times)
        print(f"{name}: first call at an unseen size {first:.1f} ms, later {later:.1f} ms, {engine.variants} variant")


def crowding(folder):
    (alone, feeds), (many, _) = (load(folder, "minilm", threads=threads) for threads in (1, 4 * os.cpu_count()))

    def compare(situation):
        one, all_ = (np.mean([milliseconds(engine.run, feeds) for _ in range(200)]) for engine in (alone, many))
        print(f"minilm, {situation}: one thread {one:.1f} ms, four for each core {all_:.1f} ms")

    compare("quiet")
    for count in (1, os.cpu_count()):
        neighbours = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
        try:
            compare(f"{count} busy neighbours")
        finally:
            for neighbour in neighbours:
                neighbour.kill()
    many.run(feeds)
    began = time.process_time()
    time.sleep(1)
    print(f"idle workers: {(time.process_time() - began) * 1e3:.1f} ms of CPU time in a second")


def streaming(folder):
    engine, feeds = load(folder, "smollm2_decode")
    caches = [name for name, value in feeds.items() if value.ndim == 4]
    stream = engine.stream({name.replace("past_key_values", "present"): name for name in caches})
    for repeats in (1, 8):
        state, seen = {name: np.tile(feeds[name], (1, 1, repeats, 1)) for name in caches}, 256 * repeats
        steps = [
            {
                "input_ids": feeds["input_ids"],
                "position_ids": np.array([[at]]),
                "attention_mask": np.ones((1, at + 1), int),
            }
            for at in range(seen, seen + 40)
        ]
        stream.run(steps[0] | state)
        streamed = median(milliseconds(stream.run, step) for step in steps[1:])
        plain = median(milliseconds(engine.run, steps[0] | state) for _ in steps)
        print(f"smollm2_decode after {seen} tokens: run {plain:.1f} ms, stream {streamed:.1f} ms")


def arenas(folder):
    for name in ("resnet50", "bert_base"):
        memory = measure(*load(folder, name), runs=1).memory
        ratio = memory.arena_bytes / memory.peak_live_bytes
        print(f"{name}: arena {memory.arena_bytes:,} bytes, {ratio:.2f} times the largest sum of live tensors")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for benchmark in (unseen_sizes, crowding, streaming, arenas):
        benchmark(Path(sys.argv[1]))

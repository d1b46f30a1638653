"""Batch inference on Ray Data. The model is compiled once, and Ray ships the engine to its workers.

python examples/ray_batch_inference.py MODEL INPUTS.npz OUTPUTS.npz [--workers 2] [--batch-size 64]

INPUTS holds an array for each of the model's inputs, with a row for each item. The first axis of each input and
output must be the batch. On a cluster, call `predict` after your own `ray.init`.
"""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fusile

Batch = dict[str, np.ndarray]
ROW = "#row"  # batches finish in any order


class Predictor:
    """Ray makes one in each worker, and a new one in place of a worker that dies, whose batches it runs again."""

    def __init__(self, engine: fusile.Engine) -> None:
        self.engine = engine

    def __call__(self, batch: Batch) -> Batch:
        results = self.engine.run({name: batch[name] for name, _ in self.engine.inputs})
        return {ROW: batch[ROW]} | {name: data for (name, _), data in zip(self.engine.outputs, results, strict=True)}


def predict(engine: fusile.Engine, inputs: Batch, workers: int, batch_size: int) -> Batch:
    import ray.data

    count = len(next(iter(inputs.values())))
    items = [{ROW: row} | {name: data[row] for name, data in inputs.items()} for row in range(count)]
    dataset = ray.data.from_items(items, override_num_blocks=-(-count // batch_size)).map_batches(
        Predictor,
        fn_constructor_args=[engine],
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
    )
    outputs = dataset.take_batch(count)
    order = np.argsort(outputs.pop(ROW))
    return {name: data[order] for name, data in outputs.items()}


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """A Ray instance that listens on loopback, and contacts nothing else. Enter this before `ray` is imported."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata servers where it runs, even with usage reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # the workers still need what is installed under the real home
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too; or else Ray finds its address by way of 8.8.8.8
        }
        with patch.dict(os.environ, settings):
            import ray

            # Ray would ask a metadata server about any TPU that it found.
            with ray.init("local", num_cpus=cpus, num_gpus=0, resources={"TPU": 0}, include_dashboard=False):
                yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()
    engine = fusile.compile(options.model, threads=1)  # Ray's workers are the parallelism
    with local_ray(options.workers):
        outputs = predict(engine, dict(np.load(options.inputs)), options.workers, options.batch_size)
    np.savez(options.outputs, **outputs)


if __name__ == "__main__":
    main()

"""The Ray Data example, on a Ray instance of its own."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.oracle import assert_same, parse_model

EXAMPLES = Path(__file__).parents[2] / "examples"

# The example's own `main`, with an engine that takes one worker down in the middle of the data.
DRIVER = """
import ipaddress, os, signal
from pathlib import Path
import psutil
import ray_batch_inference as example

class Doomed:
    def __init__(self, engine, folder):
        self.engine, self.inputs, self.outputs, self.mark = engine, engine.inputs, engine.outputs, folder / "killed"

    def run(self, feeds):
        if 100 in feeds["ids"] and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.engine.run(feeds)

def predict(engine, *arguments, original=example.predict):
    outputs = original(Doomed(engine, Path.cwd()), *arguments)
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            ends = [end for each in process.net_connections() for end in (each.laddr, each.raddr) if end]
        except psutil.NoSuchProcess:
            continue
        for end in ends:
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (process.cmdline(), end)
    return outputs

example.predict = predict
example.main()
"""


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray, from the extra `dev`")
def test_batch_inference_survives_a_killed_worker_and_stays_on_loopback(tmp_path, rng):
    table, x = rng.standard_normal((203, 8), np.float32), rng.standard_normal((203, 8), np.float32)
    text = "g (int64[n] ids, float[n, 8] x) => (y) { rows = Gather(table, ids)  y = Mul(rows, x) }"
    onnx.save(parse_model(text, weights={"table": table}), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", ids=np.arange(203), x=x)
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # any web request ends here
        settings = {f"{scheme}_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}" for scheme in ("http", "https")}
        settings |= {"no_proxy": "127.0.0.1,localhost"}
        settings |= {"PYTHONPATH": os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])}
        command = [sys.executable, "-c", DRIVER, "model.onnx", "in.npz", "out.npz", "--batch-size", "16"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert (tmp_path / "killed").exists()
    assert_same(np.load(tmp_path / "out.npz")["y"], table * x)

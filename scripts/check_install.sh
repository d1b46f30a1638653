#!/usr/bin/env bash
# Installs Fusile from a wheel and from git, each into a new environment, and runs a model with each: outside the
# checkout, with no C compiler and no ONNX Runtime. The git install takes HEAD. Needs a package index.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

cat > check.py <<'PYTHON'
import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

import fusile

assert Path(fusile.__file__).is_relative_to(sys.prefix), fusile.__file__
assert not importlib.util.find_spec("onnxruntime")
assert not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"]))

rng = np.random.default_rng(0)
x, weights = rng.standard_normal((300, 40), np.float32), rng.standard_normal((40, 50), np.float32)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[n, 40] x) => (float[n, 50] y) { h = MatMul(x, weights)  y = Tanh(h) }""")
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
onnx.save(model, "model.onnx")
engine = fusile.compile("model.onnx")
assert engine.host_steps == []
np.testing.assert_allclose(engine.run({"x": x})[0], np.tanh(x @ weights), atol=1e-4)
PYTHON

check() {
    local name=$1 requirement=$2
    "$python" -m venv "$name"
    # With wheels alone for the dependencies, and no compiler to be had, nothing can be built from C.
    CC=false CXX=false "$name/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: "$requirement"
    local bare=(env -i "PATH=$work/$name/bin" "HOME=$work/$name-home")
    "${bare[@]}" python check.py
    "${bare[@]}" fusile run model.onnx
    echo "The install from $name works."
}

"$python" -m venv builder
builder/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist "$root"
check wheel dist/fusile-*-py3-none-any.whl
check git "git+file://$root@$(git -C "$root" rev-parse HEAD)"

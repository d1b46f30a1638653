"""Calling an exported library from C, natively or under qemu-user."""

import ctypes
import io
import platform
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

import fusile
from fusile.api import open_source
from fusile.ir.inputs import checked_inputs
from fusile.tools.export.zig import run_zig

HOST = f"{platform.machine()}-linux"
ARM = "aarch64-linux"
_FOLDER = TemporaryDirectory()


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dims", ctypes.c_int64 * 8),
    )

    @classmethod
    def of(cls, array):
        return cls(array.ctypes.data, np_dtype_to_tensor_dtype(array.dtype), array.ndim, array.shape)

    def array_of(self, data):
        return np.frombuffer(data, tensor_dtype_to_np_dtype(self.type)).reshape(self.dims[: self.rank])


@cache
def _runner(system):
    source, program = Path(__file__).with_name("runner.c"), Path(_FOLDER.name, system)
    run_zig("cc", "-target", f"{system}-gnu.2.28", "-O2", str(source), "-o", str(program))
    return program


class Library:
    """As much of an engine as the operator tests use."""

    host_steps, variants = [], 1  # or else exporting fails

    def __init__(self, model, system=HOST, emulated="max", **options):
        self._folder, source = TemporaryDirectory(), open_source(model)
        self.inputs, self.outputs = source.inputs, source.outputs
        self.code, _, self.weights = fusile.export(
            model, Path(self._folder.name, "net"), target_triple=system, **options
        )
        emulator = ["qemu-aarch64", "-cpu", emulated, "-L", "/usr/aarch64-linux-gnu"] if system != HOST else []
        self._command = [*emulator, _runner(system), self.code, self.weights, len(self.inputs), len(self.outputs)]

    def run(self, feeds, **options):
        return self.measure(feeds, **options)[0]

    def measure(self, feeds, seconds=0, threads=0, callers=0):
        """The results, the seconds to the first of them, and the median seconds of the `callers`' calls."""
        arrays = (np.asarray(x, order="C") for x in checked_inputs(self.inputs, feeds))
        given = b"".join(bytes(Tensor.of(x)) + struct.pack("q", x.nbytes) + x.tobytes() for x in arrays)
        command = list(map(str, [*self._command, seconds, threads, callers]))
        done = subprocess.run(command, input=given, capture_output=True, check=False)
        if done.returncode == 1:
            raise fusile.FusileError(done.stderr.decode())
        done.check_returncode()
        stream, results = io.BytesIO(done.stdout), []
        for _ in self.outputs:
            stream.readinto(tensor := Tensor())
            results.append(tensor.array_of(stream.read(*struct.unpack("q", stream.read(8)))))
        return results, *struct.unpack("2d", stream.read())

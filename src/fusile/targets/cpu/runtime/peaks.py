"""Measuring the machine's peak rate of arithmetic and its memory bandwidth."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fusile.ir.dtypes import FLOAT32
from fusile.targets import Limits
from fusile.targets.cpu.codegen.function import Code, Function
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import Library, objects_of
from fusile.targets.cpu.runtime.workspace import address_of

_SUMS = 12  # independent ones, enough to keep the units busy
_ROUNDS = 4_000_000
_FLOATS = 1 << 26  # 256 MiB, well beyond the caches
_STREAMS = 4
_TRIES = 3


def _arithmetic(isa: Isa) -> Code:
    k, lanes = Function(isa), isa.lanes(FLOAT32)
    data = k.pointer_parameter(FLOAT32)
    factor, sums = data.load(lanes), [k.var((data + at).load(lanes)) for at in range(_SUMS)]
    with k.loop(_ROUNDS):
        for total in sums:
            total.value = factor.multiply_add(factor, total.value)
    data.store(sum((total.value for total in sums), factor))
    return k.code()


def _reading(isa: Isa) -> Code:
    k, lanes = Function(isa), isa.lanes(FLOAT32)
    data, length = k.pointer_parameter(FLOAT32), k.integer_parameter() // _STREAMS
    sums = [k.var(data.load(lanes)) for _ in range(_STREAMS)]
    with k.loop(length - lanes, step=lanes) as at:
        for stream, total in enumerate(sums):
            total.value += (data + (length * stream + at)).load(lanes)
    data.store(sum((total.value for total in sums), data.load(lanes)))
    return k.code()


def measure_limits(isa: Isa, threads: int) -> Limits:
    codes = _arithmetic(isa), _reading(isa)
    library = Library(objects_of(codes, isa))
    multiply, read = library.function(codes[0].name, 1), library.function(codes[1].name, 2)
    parts = np.array_split(np.full(_FLOATS, 0, FLOAT32), threads)
    with ThreadPoolExecutor(threads) as executor:

        def best_seconds(work: Callable[[int, int], int]) -> float:
            times = []
            for _ in range(_TRIES):
                began = time.perf_counter()
                list(executor.map(work, map(address_of, parts), map(len, parts)))
                times.append(time.perf_counter() - began)
            return min(times)

        flops = 2 * threads * _ROUNDS * _SUMS * isa.lanes(FLOAT32)
        return Limits(
            flops / best_seconds(lambda data, _: multiply(data)) / 1e9, 4 * _FLOATS / best_seconds(read) / 1e9
        )

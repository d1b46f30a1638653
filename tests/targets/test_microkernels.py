"""Every microkernel that this processor can execute, those of older processors too. The others are only compiled."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusile.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8
from fusile.targets.cpu.codegen.isa import Isa, host_isa
from fusile.targets.cpu.codegen.jit import Library, assembly, objects_of
from fusile.targets.cpu.kernels.integer_blocks import _Panel, _routine
from fusile.targets.cpu.microkernels.catalogue import KINDS, block_microkernel, microkernels_for
from fusile.targets.cpu.microkernels.routines import row_routine, streams_of, strip_routine
from fusile.targets.cpu.ops.packed import Pack, as_words


def x86(features, vector_bytes):
    return Isa("x86_64-unknown-linux-gnu", "x86-64", features, vector_bytes, 32 if vector_bytes == 64 else 16)


def arm(features):
    return Isa("aarch64-unknown-linux-gnu", "generic", features, 16, 32)


AVX2 = "+ssse3,+avx2,+fma"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl"
FLOATS, BYTES, HALVES, BFLOATS = (FLOAT32, FLOAT32), (UINT8, INT32), (INT16, INT32), (BFLOAT16, FLOAT32)

OFFERS = {  # a processor, the types that it multiplies and sums, and the instruction that it does so with
    "AVX2": (x86(AVX2, 32), FLOATS, r"vfmadd\w+ps.*ymm"),
    "AVX-512": (x86(AVX512, 64), FLOATS, r"vfmadd\w+ps.*zmm"),
    "AVX-512 bf16": (x86(AVX512 + ",+avx512bf16", 64), BFLOATS, r"vdpbf16ps.*zmm"),
    "SSE2 bytes": (x86("+sse2", 16), BYTES, r"pmaddwd|pmuludq"),
    "SSSE3 bytes": (x86("+ssse3", 16), BYTES, r"pmaddubsw"),
    "AVX2 bytes": (x86(AVX2, 32), BYTES, r"vpmaddubsw.*ymm"),
    "AVX2 halves": (x86(AVX2, 32), HALVES, r"vpmaddwd.*ymm"),
    "AVX-512 bytes": (x86(AVX512, 64), BYTES, r"vpmaddubsw.*zmm"),
    "AVX-512 halves": (x86(AVX512, 64), HALVES, r"vpmaddwd.*zmm"),
    "AVX-VNNI": (x86(AVX2 + ",+avxvnni", 32), BYTES, r"vpdpbusd.*ymm"),
    "AVX-512 VNNI": (x86(AVX512 + ",+avx512vnni", 64), BYTES, r"vpdpbusd.*zmm"),
    "NEON": (arm("+neon"), FLOATS, r"fmla\s+v\d+\.4s"),
    "NEON bytes": (arm("+neon"), BYTES, r"mla"),
    "NEON dot products": (arm("+neon,+dotprod"), BYTES, r"sdot"),
    "NEON i8mm": (arm("+neon,+dotprod,+i8mm"), BYTES, r"usmmla"),
    "NEON bf16": (arm("+neon,+bf16"), BFLOATS, r"bfmmla"),
}


def runs_here(isa):
    return all(host_isa().has(feature[1:]) for feature in isa.features.split(","))


EXECUTABLE = [name for name, (isa, *_) in OFFERS.items() if runs_here(isa)]


def tiles(name):
    isa, types, _ = OFFERS[name]
    return microkernels_for(replace(isa, triple=host_isa().triple) if runs_here(isa) else isa, *types)


def operands(micro, rng, rows, depth, columns):
    """Whole numbers, whose sums are exact in any order. Returns the left matrix, the panels, and their product."""
    a = rng.integers(0, 256, (rows, depth)) if micro.dtype == UINT8 else rng.integers(-100, 100, (rows, depth))
    b = rng.integers(*((-64, 64) if micro.saturates else (-128, 128)), (depth, columns))
    stored = b.astype(INT8 if micro.dtype == UINT8 else micro.dtype)
    panels = Pack(micro.columns).evaluate(stored if micro.per_word == 1 else as_words(stored))
    return a.astype(micro.dtype), np.ascontiguousarray(panels), (a - micro.centre) @ b


def call(code, isa, *arguments):
    library = Library(objects_of([code], isa))
    library.function(code.name, len(arguments))(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))


def test_no_kind_goes_untested():
    elsewhere = {"amx_bf16", "amx_int8", "crossed_sums"}  # see test_matrix_unit.py and test_crossed_products.py
    assert {tiles(name)[0].name for name in OFFERS} == set(KINDS) - elsewhere


@pytest.mark.parametrize("name", EXECUTABLE)
def test_each_tile_multiplies_a_strip(name, rng):
    for micro in tiles(name):
        rows, depth = 3 * micro.rows - 1, 11 * micro.per_word - (micro.dtype == BFLOAT16)
        a, panel, expected = operands(micro, rng, rows, depth, micro.columns)
        sums, offsets = np.ones((rows + 1, micro.columns), micro.sums), np.arange(rows) * depth
        routine = strip_routine(micro, panel.dtype, micro.vectors)
        call(routine, micro.isa, rows, offsets, sums, 1, a, panel, depth, 1, 0, panel)
        np.testing.assert_array_equal(sums.astype(FLOAT64) - 1, np.vstack([expected, 0 * expected[0]]))


@pytest.mark.parametrize("name", [name for name in EXECUTABLE if OFFERS[name][1] in (FLOATS, BFLOATS)])
def test_a_single_row_takes_several_panels(name, rng):
    micro = tiles(name)[0]
    count = streams_of(micro) - 1
    a, panels, expected = operands(micro, rng, 1, 10 * micro.per_word, count * micro.columns)
    sums = np.zeros_like(expected, micro.sums)
    call(row_routine(micro, panels.dtype, streams_of(micro), 1), micro.isa, a, 10, count, panels, sums, micro.columns)
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize("name", OFFERS)
def test_each_processor_gets_its_instruction(name):
    micro, instruction = tiles(name)[0], OFFERS[name][2]
    code = assembly(strip_routine(micro, micro.word, micro.vectors), micro.isa)
    hottest = max(re.split(r"^\.?LBB\w+:", code, flags=re.MULTILINE), key=lambda x: len(re.findall(instruction, x)))
    assert len(re.findall(instruction, hottest)) >= micro.unroll * micro.rows * micro.vectors // micro.chain


@pytest.mark.parametrize("name", ["AVX-512 bytes", "AVX-VNNI", "AVX-512 VNNI", "NEON dot products"])
def test_blocks_of_activations_get_the_instruction_too(name):
    isa, _, instruction = OFFERS[name]
    micro = block_microkernel(isa)
    routine = _routine(replace(micro, chain=8 if micro.saturates else 1), _Panel(32, 1, False, BFLOAT16, None))
    assert len(re.findall(instruction, assembly(routine, isa))) >= micro.rows * micro.vectors

"""Every kernel family goes through Triton's compiler for an NVIDIA and an AMD GPU. No GPU is needed."""

import dataclasses
import re
import subprocess
import tempfile
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import triton

import fusile
from fusile.ir.op import FACTORIES
from fusile.targets import Options, compile_module
from fusile.targets.gpu import Target
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.codegen.arch import MECHANISMS, Arch
from fusile.targets.gpu.kernels.pointwise import EMITTERS
from fusile.targets.gpu.kernels.registry import WRITERS
from fusile.targets.gpu.runtime.device import Device
from tests.gpu.test_quantized import E4M3, narrow_weights, quantized_product
from tests.programs import program
from tests.targets.test_operators import ATTENTION
from tests.targets.test_quantized_products import residual_block

pytestmark = pytest.mark.skipif(jit.is_interpreting(), reason="Triton either compiles or interprets, in one process")

ARCHS = {
    "sm_90": Arch("cuda", 90, 32, processors=132, shared_bytes=232_448),
    "gfx942": Arch("hip", "gfx942", 64, processors=304, shared_bytes=65_536),
}
MATRIX_INSTRUCTIONS = {"cuda": "mma", "hip": "v_mfma"}
SIZES = {"m": 100, "n": 100, "a": 3, "h": 9, "b": 20_000}

PRODUCTS = {
    "large product": "main(a: f32[4096, 768], b: f32[768, 3072]):\n return erf(matmul(a, b))",
    "split product": "main(a: f32[m, 4096], b: f32[4096, 64]):\n return relu(matmul(a, b))",
    "convolution": """main(x: f32[8, 64, 28, 28], w: f32[128, 64, 3, 3]):
        return convolution(x, w, pads=[1, 1, 1, 1])""",
    "few channels": """main(x: f32[1, 3, n, n], w: f32[64, 3, 7, 7]):
        return convolution(x, w, strides=[2, 2], pads=[3, 3, 3, 3])""",
    "last layer": """main(x: f32[32, 512, 7, 7], w: f32[2048, 512, 1, 1], skip: f32[32, 2048, 7, 7]):
        return relu(add(convolution(x, w), skip))""",
    "shared keys": """main(q: f32[a, 3, 64], k: f32[a, 64, b], v: f32[a, b, 64]):
        return matmul(softmax(matmul(q, k)), v)""",
    "attention": ATTENTION.format(repeat=3, shared=2).replace(", d]", ", 64]"),
}
OTHERS = {
    "integer product": "main(a: i32[m, 33], b: i32[33, n]):\n return matmul(a, b)",
    "depthwise": """main(x: f32[1, 32, n, n], w: f32[32, 1, 5, 5]):
        return convolution(x, w, groups=32, pads=[2, 2, 2, 2])""",
    "pools": """main(x: f16[1, 32, n, n]):
        return max_pool(x, window=[3, 3], pads=[1, 1, 1, 1]), sum_pool(x, window=[2, n])""",
    "rows": """main(x: f32[a, b], y: i64[m, n], z: bool[m, n]):
        return softmax(x), cumulative_sum(x, axis=1), reduce_prod(y, axes=[0]), reduce_min(z, axes=[1])""",
    "transpose": "main(x: i64[m, n]):\n return transpose(x, order=[1, 0])",
    "lookups": """main(x: bf16[7, n], i: i64[m], j: i32[m]):
        return gather(x, i), pick(x, i, j), iota(length=n), sizes(values=[m, 2])""",
    "scatters": """main(x: f32[7, n], u: f32[m, n], i: i64[m], y: i64[b], v: i64[m]):
        return scatter(x, u, i), scatter(x, u, i, combine="add"), scatter(x, u, i, combine="max"), scatter(y, v, i)""",
    "top-k": """main(x: f32[a, b], y: i64[8, n]):
        return top_indices(x, axis=1, count=50), top_indices(y, axis=0, count=a, largest=False)""",
    "draws": """main(x: f32[b]):
        return random_uniform(shape=f32[b]), random_normal(shape=f32[b]), random_normal(shape=f64[b])""",
    "8-bit floats": """main(x: f32[b], y: f8_e5m2[b]):
        return convert(x, dtype=dtype.f8_e4m3fn), convert(y, dtype=dtype.f32)""",
    "cache": "main(cache: f32[2, b, 8], part: f32[2, a, 8]):\n return append(cache, part, axis=1, start=a)",
}


@pytest.fixture(params=ARCHS)
def arch(request):
    return ARCHS[request.param]


def spilled(kernel):
    """The stack bytes of an NVIDIA thread, or the vector registers that AMD's compiler has put in memory."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def kernels_of(source, arch, precision=None, stack=False):
    """Each problem's writer, and what Triton made of its likeliest plan."""
    executable = compile_module(Target(Options(precision=precision), Device(arch), candidates=1), source.main)
    assert executable.host_steps == []
    written = executable.workspace.tuner.kernels(executable.problems.values(), SIZES)
    found = [
        (problem.writer, jit.compiled(code, arch)) for problem, kernel in written.items() for code, _ in kernel.phases
    ]
    assert found and all(kernel.metadata.shared <= arch.shared_bytes for _, kernel in found)
    assert stack or [spilled(kernel) for _, kernel in found] == [0] * len(found)
    return found


def uses_matrix_units(kernels, arch):
    assembly = "".join(kernel.asm["ptx" if arch.backend == "cuda" else "amdgcn"] for _, kernel in kernels)
    return MATRIX_INSTRUCTIONS[arch.backend] in assembly


@pytest.mark.parametrize("name", PRODUCTS)
def test_halves_use_the_matrix_units(arch, name):
    assert uses_matrix_units(kernels_of(program(PRODUCTS[name]), arch, "fp16"), arch)


@pytest.mark.parametrize(
    ("model", "precision", "nvidia", "amd"),
    [
        (partial(quantized_product, np.uint8, np.int8, 4096, 768, 768), None, r"wgmma.*s32\.s8\.s8", "v_mfma_i32.*i8"),
        (partial(residual_block, np.uint8), None, r"mma.*s32\.s8\.s8", "v_mfma_i32.*i8"),
        (partial(quantized_product, E4M3, E4M3, 4096, 768, 768), None, r"wgmma.*e4m3\.e4m3", "v_mfma_f32.*f16"),
        (partial(narrow_weights, ml_dtypes.int4, 1, 2048, 2048, 32), "fp16", r"mma.*f16\.f16", "v_mfma_f32.*f16"),
        (partial(narrow_weights, ml_dtypes.uint4, 4096, 768, 768, 24), "bf16", r"wgmma.*bf16", "v_mfma_f32.*bf16"),
        (partial(narrow_weights, np.int8, 1, 576, 1536, 64), None, r"fma\.rn\.f32", "v_mfma_f32.*f32"),
    ],
    ids=["int8", "int8 convolutions", "fp8", "int4 for a token", "int4 in odd groups", "int8 weights"],
)
def test_quantized_products(arch, model, precision, nvidia, amd):
    kernels = kernels_of(fusile.parse_onnx(model()), arch, precision)
    language, instruction = ("ptx", nvidia) if arch.backend == "cuda" else ("amdgcn", amd)
    assert any(re.search(instruction, kernel.asm[language]) for _, kernel in kernels)


def test_bfloat16_uses_the_matrix_units(arch):
    assert uses_matrix_units(kernels_of(program(PRODUCTS["split product"]), arch, "bf16"), arch)


@pytest.mark.parametrize("precision", [None, "tf32"])
@pytest.mark.parametrize("name", ["split product", "attention"])
def test_float32_is_rounded_only_on_request(arch, name, precision):
    kernels = kernels_of(program(PRODUCTS[name]), arch, precision)
    language, mark = ("ptx", ".tf32") if arch.backend == "cuda" else ("amdgcn", "_xf32")
    assert any(mark in kernel.asm[language] for _, kernel in kernels) == (precision == "tf32")


@pytest.mark.parametrize(("precision", "head"), [(None, 128), (None, 256), ("fp16", 256)])
def test_attention_with_long_heads_fits(arch, precision, head):
    text = f"""main(q: f32[8, m, {head}], k: f32[8, {head}, b], v: f32[8, b, {head}]):
        return matmul(softmax(matmul(q, k)), v)"""
    assert "OnlineSoftmax" in [type(writer).__name__ for writer, _ in kernels_of(program(text), arch, precision)]


def test_a_product_is_contracted_only_into_its_one_reader():
    """Softmax subtracts from the same rounded product that its maximum saw. `.rn` forbids ptxas to contract."""

    def float_arithmetic(result):
        source = program(f"main(x: f32[64, 32], y: f32[64, 32]):\n p = mul(x, y)\n return {result}")
        [(_, kernel)] = kernels_of(source, ARCHS["sm_90"])
        return set(re.findall(r"\b((?:fma|mul|add|sub)(?:\.rn)?)\.f32", kernel.asm["ptx"]))

    assert float_arithmetic("sub(p, reduce_max(p, axes=[1]))") == {"mul.rn", "sub.rn"}
    assert float_arithmetic("add(p, x)") == {"fma.rn"}


def test_a_float32_product_still_contracts():
    [(_, kernel)] = kernels_of(program(PRODUCTS["split product"]), ARCHS["sm_90"])
    assert "fma.rn.f32" in kernel.asm["ptx"] and "mul.rn.f32" not in kernel.asm["ptx"]


@pytest.mark.parametrize("on", ["overlap", "prefetch"])
def test_each_switch_leaves_its_instructions_out(on):
    source = program("main(x: f32[4, 2]):\n return matmul(x, literal(f32[2, 2](1, 2, 3, 4)))")
    arch = dataclasses.replace(ARCHS["sm_90"], off=tuple(name for name in MECHANISMS if name != on))
    [(_, kernel)] = kernels_of(source, arch)
    found = "griddepcontrol.wait" in kernel.asm["ptx"], kernel.metadata.launch_pdl, "prefetch.g" in kernel.asm["ptx"]
    assert found == (on == "overlap", on == "overlap", on == "prefetch")


def test_addresses_from_the_table_are_still_known_to_be_aligned():
    [(_, kernel)] = kernels_of(program("main(x: f32[b, 64]):\n return neg(x)"), ARCHS["sm_90"])
    assert "tensor0_word" in kernel.asm["ttir"]
    assert re.search(r"ld\.global\.v4.*st\.global\.v4", kernel.asm["ptx"], re.DOTALL)


def test_every_other_family(arch):
    writers = {type(writer) for text in OTHERS.values() for writer, _ in kernels_of(program(text), arch)}
    products = {
        "ImplicitProduct",
        "OnlineSoftmax",
        "CentredProduct",
        "CentredImplicitProduct",
        "DequantizingProduct",
        "Float8Product",
    }
    assert {writer.__name__ for writer in set(WRITERS.values()) - writers} == products


@pytest.mark.parametrize("dtype", ["f32", "f64", "i64", "u8", "bool"])
def test_every_pointwise_operator(arch, dtype):
    """As one chain, which takes one compile."""
    source = program(f"main(a: {dtype}[n], b: {dtype}[n]):\n pass")
    main, used = source.main, 0
    last, b = main.parameters.values()
    for name, factory in FACTORIES.items():
        for others in ([], [b], [b, b]) if factory in EMITTERS and not dataclasses.fields(factory) else ():
            try:
                result = main.add_instruction(fusile.make_op(name), last, *others) if name != "fill" else last
            except fusile.FusileError:
                continue
            last, used = main.add_instruction(fusile.make_op("convert", dtype=b.dtype), result), used + 1
    assert used > 8 and kernels_of(source, arch, stack=True)  # sines of large angles need one

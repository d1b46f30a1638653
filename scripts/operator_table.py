"""Writes the table of ONNX operators: python scripts/operator_table.py docs/operators.md

The opsets come from the importers. How an operator runs is observed: the onnx package's tests of it go through the
CPU target's passes, and whatever is then left without a kernel is a host step. No code is generated.
"""

import sys
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as rival

from fusile import FusileError
from fusile.api import open_source
from fusile.frontends.onnx import importer, reader  # noqa: F401 (loading `importer` fills IMPORTERS)
from fusile.frontends.onnx.graph import CLASSICAL
from fusile.frontends.onnx.registry import IMPORTERS, find_importer
from fusile.ir.control_op import ControlOp
from fusile.ir.inputs import checked_inputs
from fusile.ir.module import Module
from fusile.ops.memory import unwrapped
from fusile.passes import run_passes
from fusile.runtime.host import without_kernels
from fusile.runtime.narrowing import seen_in
from fusile.runtime.schedule import host_calls
from fusile.targets import Options, find_target
from fusile.targets.cpu.codegen.pointer import NATIVE_TYPES
from fusile.targets.cpu.runtime.generation import SCHEDULER

MICROSOFT = "com.microsoft"
NEWEST = onnx.defs.onnx_opset_version()

Case = tuple[onnx.ModelProto, list | None]

STUMP = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_featureids = [0, 0, 0], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], {0}_treeids = [0], {0}_nodeids = [1], {0}_ids = [0], {0}_weights = [1.0]"""

# Nodes for the operators that the onnx package does not test on their own: attributes, and inputs. = marks a weight.
SAMPLES = {
    "Affine": "float[2]",
    "ConcatFromSequence<axis = 0>": "seq(float[2])",
    "Crop<border = [1, 1, 1, 1]>": "float[1,3,8,8]",
    "DynamicSlice": "float[8] int64[1] int64[1]",
    "ImageScaler": "float[1,3,8,8]",
    "MaxRoiPool<pooled_shape = [2, 2]>": "float[1,3,8,8] float[2,5]",
    "MemcpyFromHost": "float[2]",
    "MemcpyToHost": "float[2]",
    "Multinomial": "float[2,4]",
    "Optional": "float[2]",
    "ParametricSoftplus": "float[2]",
    "RandomNormal<shape = [2]>": "",
    "RandomNormalLike": "float[2]",
    "RandomUniform<shape = [2]>": "",
    "RandomUniformLike": "float[2]",
    "Scale": "float[2]",
    "ScaledTanh": "float[2]",
    "SequenceAt": "seq(float[2]) int64",
    "SequenceConstruct": "float[2] float[2]",
    "SequenceEmpty": "",
    "SequenceErase": "seq(float[2])",
    "SequenceLength": "seq(float[2])",
    "SimplifiedLayerNormalization": "float[2,8] float[8]",
    "ai.onnx.ml.CastMap": "map(int64,float)",
    'ai.onnx.ml.CategoryMapper<cats_int64s = [1], cats_strings = ["a"]>': "string[2]",
    "ai.onnx.ml.DictVectorizer<int64_vocabulary = [1]>": "map(int64,float)",
    "ai.onnx.ml.FeatureVectorizer<inputdimensions = [2]>": "float[3,2]",
    "ai.onnx.ml.Imputer<imputed_value_floats = [1.0]>": "float[3,2]",
    "ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0], classlabels_ints = [0, 1]>": "float[3,1]",
    "ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0]>": "float[3,2]",
    "ai.onnx.ml.Normalizer": "float[3,2]",
    "ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 2]>": "int64[3]",
    "ai.onnx.ml.SVMClassifier<coefficients = [1.0, 2.0], classlabels_ints = [0, 1]>": "float[3,1]",
    "ai.onnx.ml.SVMRegressor<coefficients = [1.0, 2.0]>": "float[3,2]",
    "ai.onnx.ml.Scaler<scale = [2.0]>": "float[3,2]",
    f"ai.onnx.ml.TreeEnsembleClassifier<{STUMP.format('class')}, classlabels_int64s = [0, 1]>": "float[3,2]",
    f"ai.onnx.ml.TreeEnsembleRegressor<{STUMP.format('target')}>": "float[3,2]",
    "ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>": "float[3,2]",
    "com.microsoft.Attention<num_heads = 2>": "float[1,3,8] float[8,24] float[24]",
    "com.microsoft.BiasAdd": "float[1,3,8] float[8] float[1,3,8]",
    "com.microsoft.BiasGelu": "float[2,8] float[8]",
    "com.microsoft.BiasSplitGelu": "float[1,3,8] float[8]",
    "com.microsoft.CDist": "float[2,8] float[3,8]",
    "com.microsoft.ConvTransposeWithDynamicPads": "float[1,3,8] float[3,4,2] =int64[2]",
    "com.microsoft.DecoderMaskedMultiHeadAttention<num_heads = 2>": "float[1,1,24]",
    "com.microsoft.DequantizeLinear": "uint8[2,8] float uint8",
    "com.microsoft.DynamicQuantizeLSTM<hidden_size = 2>": (
        "float[3,1,5] int8[1,5,8] int8[1,2,8] float[1,16] int32[1] float[1,1,2] float[1,1,2] float[1,6] "
        "float[1] int8[1] float[1] int8[1]"
    ),
    "com.microsoft.DynamicQuantizeMatMul": "float[2,8] int8[8,4] float",
    "com.microsoft.EmbedLayerNormalization": (
        "int32[1,3] int32[1,3] float[9,8] float[4,8] float[2,8] float[8] float[8]"
    ),
    "com.microsoft.ExpandDims": "float[2] =int32",
    "com.microsoft.FastGelu": "float[2,8]",
    'com.microsoft.FusedConv<activation = "Relu">': "float[1,3,8] float[4,3,2]",
    'com.microsoft.FusedGemm<activation = "Relu">': "float[2,8] float[8,4]",
    "com.microsoft.FusedMatMul": "float[2,8] float[8,4]",
    "com.microsoft.GatedAdd": "float[2,8] float[2,8] float[2,1]",
    "com.microsoft.GatedRMSNorm": "float[2,8] float[8] float[2,8]",
    "com.microsoft.GatherBlockQuantized<block_size = 16>": "=uint8[4,16] int64[3] =float[4,2]",
    "com.microsoft.GatherND": "float[3,4] int64[2,2]",
    "com.microsoft.Gelu": "float[2,8]",
    "com.microsoft.GemmFastGelu": "float[2,8] float[8,4]",
    "com.microsoft.GridSample": "float[1,3,8,8] float[1,4,4,2]",
    "com.microsoft.GroupNorm<activation = 1, groups = 2>": "float[1,3,3,8] float[8] float[8]",
    "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>": (
        "float[1,1,16] float[1,1,8] float[1,1,8] float[1,1,4,8] float[1,1,4,8] int32[1] int32"
    ),
    "com.microsoft.MRotaryEmbedding<mrope_section = [2, 1, 1]>": "float[1,2,3,8] int64[3,1,3] float[9,4] float[9,4]",
    "com.microsoft.MatMulBnb4<K = 16, N = 1, block_size = 16, quant_type = 1>": "float[2,16] =uint8[8] =float[1]",
    "com.microsoft.MatMulInteger16": "int16[2,8] int16[8,4]",
    "com.microsoft.MatMulIntegerToFloat": "uint8[2,8] int8[8,4] float float",
    "com.microsoft.MatMulNBits<K = 16, N = 1, block_size = 16>": "float[2,16] =uint8[1,1,8] float[1]",
    "com.microsoft.MoE": "float[2,8] float[2,4] =float[4,8,8] =float[4,8] =float[4,8,8]",
    "com.microsoft.MultiHeadAttention<num_heads = 2>": "float[1,3,8] float[1,3,8] float[1,3,8]",
    "com.microsoft.NhwcConv": "float[1,8,3] float[4,2,3]",
    "com.microsoft.NhwcFusedConv": "float[1,8,3] float[4,3,2]",
    "com.microsoft.NhwcMaxPool<kernel_shape = [2]>": "uint8[1,8,3]",
    "com.microsoft.Pad": "float[2] int64[2]",
    "com.microsoft.QAttention<num_heads = 2>": "uint8[1,3,8] =int8[8,24] float[24] float float",
    "com.microsoft.QEmbedLayerNormalization": (
        "int32[1,3] int32[1,3] uint8[9,8] uint8[4,8] uint8[2,8] uint8[8] uint8[8] int32[1,3] float float "
        "float float float"
    ),
    "com.microsoft.QGemm": "uint8[2,8] float uint8 int8[8,4] float int8",
    "com.microsoft.QLinearAdd": "uint8[8] float uint8 uint8[8] float uint8 float",
    "com.microsoft.QLinearAveragePool<kernel_shape = [2]>": "uint8[1,3,8] float uint8 float",
    "com.microsoft.QLinearConcat<axis = 0>": "float uint8 uint8[8] float uint8",
    "com.microsoft.QLinearConv": "uint8[1,3,8] float uint8 int8[4,3,2] float int8 float uint8",
    "com.microsoft.QLinearGlobalAveragePool": "uint8[1,3,8] float uint8 float",
    "com.microsoft.QLinearLeakyRelu": "uint8[8] float uint8 float",
    "com.microsoft.QLinearMul": "uint8[8] float uint8 uint8[8] float uint8 float",
    "com.microsoft.QLinearReduceMean": "uint8[8] float uint8 float",
    "com.microsoft.QLinearSigmoid": "uint8[8] float uint8 float",
    "com.microsoft.QLinearSoftmax<opset = 13>": "uint8[8] float uint8 float",
    "com.microsoft.QLinearWhere": "bool[8] uint8[8] float uint8 uint8[8] float uint8 float uint8",
    "com.microsoft.QMoE": (
        "float[2,16] float[2,4] =uint8[4,16,8] =float[4,16] =float[4,16] =uint8[4,16,8] =float[4,16]"
    ),
    "com.microsoft.QuantizeLinear": "float[2,8] float uint8",
    "com.microsoft.QuickGelu": "float[2,8]",
    "com.microsoft.Range": "int32 int32",
    "com.microsoft.RotaryEmbedding": "float[1,3,8] int64[1,3] float[4,2] float[4,2]",
    "com.microsoft.ScaledSiLU": "float[2]",
    "com.microsoft.SimplifiedLayerNormalization": "float[2,8] float[8]",
    "com.microsoft.SkipGroupNorm<activation = 1, groups = 2>": "float[1,3,3,8] float[8] float[8] float[1,8]",
    "com.microsoft.SkipLayerNormalization": "float[1,3,8] float[1,3,8] float[8]",
    "com.microsoft.SkipSimplifiedLayerNormalization": "float[1,3,8] float[1,3,8] float[8]",
    'com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "", tokenexp = "a">': "string[2]",
    "com.microsoft.TransposeMatMul": "float[2,8] float[8,4]",
    "com.microsoft.Trilu": "float[3,4]",
    "com.microsoft.UnfoldTensor<size = 2>": "float[8]",
}

INTRODUCTION = f"""\
# Operators

`make docs` generates this page from the code. It covers the default domain up to opset {NEWEST}, `ai.onnx.ml` and
`com.microsoft`. [ONNX support](onnx.md) has the limits, and the differences from ONNX Runtime.

The last column tells how the `cpu` target runs the onnx package's tests of the operator, or a sample node:

- **compiled**: as generated kernels, or at no cost, as a view or a constant.
- **host step**: NumPy computes the part that is named, between the kernels. "In some cases" means that other tests
  of the operator are compiled.
- **Python for containers**: if the values are sequences or optionals, Python runs the compiled bodies in turn.

Kernels exist for booleans, integers of 8 to 64 bits, and float16, bfloat16, float32 and float64. On any other type,
an operator is a host step. `engine.host_steps` gives the answer for a particular model.
"""

LACKING = """\
## What ONNX Runtime has and Fusile lacks

ONNX Runtime {} runs these operators of `com.microsoft` on a CPU. Fusile refuses a model that has one, and names it.

{}

It also defines these, mostly for GPUs and for training:

{}

The domains `com.microsoft.nchwc` and `com.ms.internal.nhwc` hold layouts that ONNX Runtime chose for one processor.
Compile the original file instead, or one that was saved at the level `ORT_ENABLE_EXTENDED`.
"""


def operators() -> list[tuple[str, str]]:
    standard = {("", schema.name) for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return sorted(standard | IMPORTERS.keys())


def opsets(domain: str, kind: str) -> str:
    if domain:
        return ", ".join(str(each.since) for each in IMPORTERS[domain, kind])
    defined = [opset for opset in range(1, NEWEST + 1) if onnx.defs.has(kind, opset)] or range(1, NEWEST + 1)
    usable = [opset for opset in defined if find_importer("", kind, opset) or reader.has_standard_function(kind, opset)]
    starts = [opset for opset in usable if opset - 1 not in usable]
    ends = [opset for opset in usable if opset + 1 not in usable]
    spans = (str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return ", ".join(spans) or "none"


def ones(declared: onnx.ValueInfoProto) -> onnx.TensorProto:
    tensor = declared.type.tensor_type
    data = np.ones([dim.dim_value for dim in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return onnx.numpy_helper.from_array(data, declared.name)


def cases() -> Iterator[Case]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        if len(test.model.graph.node) == 1:
            arrays = (onnx.numpy_helper.to_array(x) if type(x) is onnx.TensorProto else x for x in test.data_sets[0][0])
            yield test.model, list(arrays)
    for node, types in SAMPLES.items():
        inputs = {f"x{index}": declared for index, declared in enumerate(types.split())}
        signature = ", ".join(f"{declared.lstrip('=')} {name}" for name, declared in inputs.items())
        header = f'<ir_version: 10, opset_import: ["": {NEWEST}, "{MICROSOFT}": 1, "{CLASSICAL}": 4]>'
        model = onnx.parser.parse_model(f"{header} g ({signature}) => (y) {{ y = {node}({', '.join(inputs)}) }}")
        model.graph.initializer.extend(ones(each) for each in model.graph.input if inputs[each.name].startswith("="))
        yield model, None


def lowered(model: onnx.ModelProto, example: list | None) -> Module:
    source = open_source(model)
    inputs = source.inputs
    if example is not None:
        example = checked_inputs(inputs, {name: value for (name, _), value in zip(inputs, example, strict=True)})
        inputs = seen_in(inputs, example, split_names=True)
    module = source.build(inputs, {}, example).main
    run_passes(module, find_target("cpu", Options(threads=1)).passes())
    return module


def has_native_types(model: onnx.ModelProto) -> bool:
    codes = (value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output))
    return all(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) in NATIVE_TYPES for code in codes if code)


def verdict(found: list[Case]) -> str:
    """Cases on types without kernels count only for an operator that has no others."""
    modules = []
    for case in [case for case in found if has_native_types(case[0])] or found:
        try:
            modules.append(lowered(*case))
        except FusileError as error:
            print(f"{case[0].graph.name} is refused: {error}", file=sys.stderr)
    if not modules:
        raise SystemExit("No case could be imported; add one to SAMPLES.")
    schedules = [SCHEDULER.schedule(module) for module in modules]
    steps = [{unwrapped(at.op).name for at in without_kernels(schedule)} for schedule in schedules]
    hosted = any(isinstance(unwrapped(at.op), ControlOp) for each in schedules for at, *_ in host_calls(each))
    words = ["compiled, but Python for containers"] if hosted else []
    if any(steps):
        names = ", ".join(f"`{name}`" for name in sorted(set().union(*steps)))
        words.append(f"host step{'' if all(steps) else ' in some cases'} ({names})")
    return "; ".join(words) or "compiled"


def lacking() -> str:
    """What the installed ONNX Runtime has of its own."""
    schemas = {each.name for each in rival.get_all_operator_schema() if each.domain == MICROSOFT}
    missing = {kind for kind in schemas if (MICROSOFT, kind) not in IMPORTERS}
    on_cpu = missing & {each.op_name for each in rival.get_all_opkernel_def() if each.domain == MICROSOFT}
    lists = (textwrap.fill(", ".join(sorted(kinds)) + ".", 120) for kinds in (on_cpu, missing - on_cpu))
    return LACKING.format(onnxruntime.__version__, *lists)


def page() -> str:
    by_operator: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases():
        [node] = case[0].graph.node
        by_operator[node.domain, node.op_type].append(case)
    lines, last_domain = [INTRODUCTION.rstrip()], None
    for domain, kind in operators():
        if domain != last_domain:
            lines += ["", f"## {domain or 'Default domain'}", "", "| Operator | Opsets | On `cpu` |", "|---|---|---|"]
        versions, last_domain = opsets(domain, kind), domain
        if versions != "none" and not by_operator[domain, kind]:
            raise SystemExit(f"Add a node of {kind} to SAMPLES.")
        runs = "refused" if versions == "none" else verdict(by_operator[domain, kind])
        lines.append(f"| {kind} | {versions} | {runs} |")
    return "\n".join([*lines, "", lacking()])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page())

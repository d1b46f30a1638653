"""Scripts as they are written for MIGraphX."""

import array
import ctypes

import ml_dtypes
import numpy as np
import onnx
import pytest

from fusile import FusileError
from fusile.compat import migraphx
from tests.networks import bert, resnet
from tests.oracle import assert_same, parse_model, run_onnxruntime

Range = migraphx.shape.dynamic_dimension
REF = migraphx.get_target("ref")
LAYER = parse_model(
    "g (float[batch, ?, 32] x, float gain) => (float[batch, ?, 16] y, float z) { a = MatMul(x, w)\n y = Mul(a, gain)\n"
    "z = Neg(gain) }",
    weights={"w": np.random.default_rng(0).standard_normal((32, 16), "float32")},
)


def parsed(model=LAYER, **options):
    return migraphx.parse_onnx_buffer(model.SerializeToString(), **options)


def generated(p, seed=0):
    return {name: migraphx.generate_argument(s, seed) for name, s in p.get_parameter_shapes().items()}


def arrays(arguments):
    return [np.array(each) for each in arguments]


def test_parse_compile_and_run(target, tmp_path, capsys):
    model, feeds = resnet()
    onnx.save(model, tmp_path / "model.onnx")
    [(name, images)] = feeds(2, 32).items()
    p = migraphx.parse_onnx(str(tmp_path / "model.onnx"), map_input_dims={name: list(images.shape)})
    shapes = p.get_output_shapes()
    assert not p.is_compiled() and {"@param", "convolution", "@return"} <= {x.name() for x in p.get_main_module()}
    p.compile(migraphx.get_target(target), offload_copy=target == "gpu", fast_math=False)  # only the GPU heeds it
    assert p.is_compiled() and (p.get_parameter_names(), p.get_output_shapes()) == ([name], shapes)
    results = p.run({name: migraphx.argument(images), "spare": images})
    assert_same(arrays(results), run_onnxruntime(model, {name: images}), 1e-4)
    assert [each.get_shape() for each in results] == shapes
    p.print()
    assert "convolution(" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 32]),
        ({"default_dim_value": 3}, [3, 3, 32]),
        ({"default_dim_value": 3, "map_input_dims": {"x": [2, 5, 32], "gain": [1]}}, [2, 5, 32]),
        ({"default_dyn_dim_value": Range(1, 4)}, [Range(1, 4), Range(1, 4), 32]),
        ({"default_dim_value": 3, "dim_params": {"batch": Range(2, 8, {4})}}, [Range(2, 8, {4}), 3, 32]),
        ({"map_dyn_input_dims": {"x": [Range(2, 2), Range(0, 9), Range(32, 32)]}}, [2, Range(0, 9), 32]),
    ],
)
def test_open_sizes(options, expected):
    p = parsed(**options)
    expected = [each if isinstance(each, Range) else Range(each, each) for each in expected]
    assert p.get_parameter_shapes()["x"].dyn_dims() == expected
    assert p.get_output_shapes()[0].dyn_dims() == [*expected[:2], Range(16, 16)]


def test_dynamic_sizes_run_within_their_bounds(target):
    model, feeds = bert()
    p = parsed(model, map_dyn_input_dims={name: [Range(1, 4), Range(2, 9)] for name in ("ids", "mask")})
    p.compile(migraphx.get_target(target))
    for sizes in ((1, 9), (3, 2)):
        assert_same(arrays(p.run(given := feeds(*sizes))), run_onnxruntime(model, given), 1e-4)
    with pytest.raises(FusileError, match=r"range 1\.\.4"):
        p.run(feeds(5, 2))


@pytest.mark.parametrize("gain", [np.float32(2), np.float32([2]), migraphx.fill_argument(migraphx.shape(), 2)])
def test_a_scalar_has_one_axis(gain):
    p = parsed()
    _, z = p.run({**generated(p), "gain": gain})
    assert np.array(z).tolist() == [-2] and z.get_shape() == p.get_parameter_shapes()["gain"]
    assert repr(z.get_shape()) == "float_type, {1}, {0}"


def test_external_data_beside_a_buffer(tmp_path):
    copy = onnx.ModelProto.FromString(LAYER.SerializeToString())
    onnx.save(copy, tmp_path / "model.onnx", save_as_external_data=True)
    buffer = (tmp_path / "model.onnx").read_bytes()
    assert migraphx.parse_onnx_buffer(buffer, external_data_path=str(tmp_path)) == parsed()


def test_sizes_for_an_absent_input_cost_a_warning():
    with pytest.warns(UserWarning, match=r"Ignoring the sizes for \['absent'\]"):
        assert parsed(map_input_dims={"absent": [2]}) == parsed() != parsed(default_dim_value=2)


@pytest.mark.parametrize("compiled_for", [None, "ref", "cpu"])
def test_save_and_load(compiled_for, tmp_path):
    p = parsed(default_dim_value=2)
    if compiled_for:
        p.compile(migraphx.get_target(compiled_for), offload_copy=False)
    migraphx.save(p, str(tmp_path / "model.mxr"), format="msgpack")
    loaded = migraphx.load(str(tmp_path / "model.mxr"))
    assert loaded.is_compiled() == p.is_compiled() and loaded.get_parameter_shapes() == p.get_parameter_shapes()
    assert loaded.run(generated(p)) == p.run(generated(p))
    assert loaded == p


@pytest.mark.parametrize(
    ("quantize", "least", "most"),
    [
        (lambda p, t, samples: migraphx.quantize_fp16(p), 1e-5, 1e-3),
        (lambda p, t, samples: migraphx.quantize_bf16(p, ["dot", "add"]), 1e-3, 1e-2),
        (lambda p, t, samples: migraphx.quantize_fp16(p, ["convolution"]), 0, 1e-6),
        (lambda p, t, samples: migraphx.quantize_int8(p, t, samples), 1e-3, 2e-2),
        (lambda p, t, samples: migraphx.quantize_int8(p, t), 1e-3, 2e-2),
        (lambda p, t, samples: migraphx.quantize_fp8(p, t, samples), 1e-2, 1e-1),
    ],
)
def test_quantizing_is_in_place(quantize, least, most):
    p, t = parsed(default_dim_value=4), migraphx.get_target("cpu")
    shapes, expected = p.get_output_shapes(), np.array(p.run(generated(p))[0])
    quantize(p, t, [generated(p, seed) for seed in range(3)])
    p.compile(t)
    assert least <= np.linalg.norm(p.run(generated(p))[0] - expected) / np.linalg.norm(expected) <= most
    assert p.get_output_shapes() == shapes


def test_shapes():
    turned = migraphx.shape(type="int64_t", lens=[3, 2], strides=[1, 3])
    assert (turned.type_string(), turned.type_size(), turned.bytes(), turned.elements()) == ("int64_type", 8, 48, 6)
    assert turned.packed() and turned.transposed() and not (turned.standard() or turned.broadcasted())
    spread = migraphx.shape(lens=[2, 64, 3], strides=[0, 1, 0])
    assert spread.broadcasted() and not spread.scalar() and (spread.ndim(), spread.bytes()) == (3, 256)
    half = migraphx.shape.type_t.half_type
    assert {migraphx.shape(type=each).type() for each in ("half", "half_type", half, 1)} == {half}
    dynamic = migraphx.shape(dyn_dims=[Range(1, 4, {2}), Range(3, 3)])
    assert dynamic.dynamic() and dynamic.bytes() == 48 and dynamic != migraphx.shape(lens=[4, 3])
    assert dynamic.dyn_dims() == [Range(1, 4, {2}), Range(3, 3)] and Range().is_fixed()


def test_an_argument_is_a_view_and_a_buffer():
    data = array.array("f", range(6))
    wrapped = migraphx.argument(memoryview(data).cast("B").cast("f", (2, 3)))
    data[0] = 7
    assert wrapped.tolist() == [7, 1, 2, 3, 4, 5] and ctypes.c_float.from_address(wrapped.data_ptr()).value == 7
    assert memoryview(wrapped).shape == (2, 3) and bytes(wrapped) == data.tobytes()
    assert type(np.array(wrapped)) is type(wrapped + 1) is np.ndarray
    assert migraphx.argument(np.array(wrapped).T).get_shape() == migraphx.shape(lens=[3, 2], strides=[1, 3])


def test_an_address_in_the_host():
    p = parsed(default_dim_value=2)
    params = generated(p)
    pointers = {name: migraphx.argument_from_pointer(x.get_shape(), x.data_ptr()) for name, x in params.items()}
    params["x"][...] *= 2
    assert p.run_async(pointers, 0, "ihipStream_t") == p.run(params) and pointers["x"].tolist() == params["x"].tolist()


@pytest.mark.parametrize("kind", migraphx.shape.type_t)
def test_making_arguments(kind):
    s = migraphx.shape(type=kind, lens=[8, 4], strides=[1, 8])
    first, again, other = (migraphx.generate_argument(s, seed) for seed in (1, 1, 2))
    assert first == again and first != other and first.get_shape() == s
    assert migraphx.create_argument(s, first.tolist()) == first
    assert migraphx.fill_argument(s, 1).tolist() == [1] * 32


X = np.random.default_rng(0).uniform(0.1, 1, (1, 2, 4, 4)).astype("float32")
BLOCKS = X.reshape(1, 2, 2, 2, 2, 2)
PADDED = np.pad(X, [(0, 0), (0, 0), (1, 1), (0, 0)])
ONES, MODE = np.ones((1, 2, 3, 1), "float32"), migraphx.op.pooling_mode
POOL = {"lengths": [2, 2], "stride": [2, 2], "padding": [0, 0]}


def built(name, *operands, **attributes):
    p = migraphx.program()
    main = p.get_main_module()
    inputs = [main.add_parameter(f"x{at}", migraphx.argument(x).get_shape()) for at, x in enumerate(operands)]
    result = main.add_instruction(migraphx.op(name, **attributes), inputs)
    assert result.op() == migraphx.op(name, **attributes) and result.name() == name
    return p, result


@pytest.mark.parametrize(
    ("name", "attributes", "operands", "expected"),
    [
        ("add", {}, [X, X], X + X),
        ("dot", {}, [X, X], X @ X),
        ("rsqrt", {}, [X], X**-0.5),
        ("recip", {}, [X], 1 / X),
        ("greater", {}, [X, 1 - X], X > 1 - X),
        ("logical_xor", {}, [X > 0.3, X > 0.6], (X > 0.3) ^ (X > 0.6)),
        ("fmod", {}, [-X, X / 2.5], np.fmod(-X, X / 2.5)),
        ("mod", {}, [np.int32([-7, 7]), np.int32([3, -3])], np.int32([2, -2])),
        ("leaky_relu", {"alpha": 0.5}, [-X], -X / 2),
        ("softmax", {}, [X], np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("reduce_mean", {"axes": [1, -1]}, [X], X.mean((1, 3), keepdims=True)),
        ("argmax", {"axis": 2}, [X], X.argmax(2, keepdims=True)),
        ("convert", {"target_type": int(migraphx.shape.type_t.half_type)}, [X], X.astype("float16")),
        ("reshape", {"dims": [0, -1, 8]}, [X], X.reshape(1, 4, 8)),
        ("reshape", {"dims": [1, 2, 4, 4]}, [X], X),
        ("transpose", {"permutation": [0, 2, 3, 1]}, [X], X.transpose(0, 2, 3, 1)),
        ("contiguous", {}, [X.T], X.T),
        ("squeeze", {"axes": [0]}, [X], X[0]),
        ("unsqueeze", {"axes": [1]}, [X], X[:, None]),
        ("slice", {"axes": [3], "starts": [-3], "ends": [99]}, [X], X[..., 1:]),
        ("concat", {"axis": 1}, [X, -X], np.concatenate([X, -X], 1)),
        ("gather", {"axis": 2}, [X, np.array(-1)], X[:, :, -1]),
        ("pad", {"pads": [0, 0, 1, 0] * 2, "value": 0}, [X], PADDED),
        ("pad", {"pads": [1, 0], "mode": 1}, [np.int32([1, 2])], np.int32([2, 1, 2])),
        ("multibroadcast", {"out_lens": [3, 2, 4, 4]}, [X], X.repeat(3, 0)),
        ("broadcast", {"axis": 1, "out_lens": [1, 2, 2]}, [np.int32([1, 2])], np.int32([[[1, 1], [2, 2]]])),
        ("pooling", {"mode": MODE.max, **POOL}, [X], BLOCKS.max((3, 5))),
        ("pooling", {"mode": MODE.average, **POOL}, [X], BLOCKS.mean((3, 5))),
        ("pooling", {"mode": MODE.lpnorm, "lp_order": 1, **POOL}, [X], BLOCKS.sum((3, 5))),
        (
            "convolution",
            {"padding": [1, 0], "stride": [1, 2]},
            [X, ONES],
            sum(PADDED[:, :, at : at + 4, ::2] for at in range(3)).sum(1, keepdims=True),
        ),
        ("convolution_backwards", {"stride": [3, 1]}, [X[:, :1], ONES], X[:, :1].repeat(3, 2).repeat(2, 1)),
        ("fill", {}, [np.float32([3]), X], np.full_like(X, 3)),
        ("quantizelinear", {}, [X, X / 4], np.full(X.shape, 4, "uint8")),
    ],
)
def test_operators(name, attributes, operands, expected):
    p, result = built(name, *operands, **attributes)
    assert result.shape().lens() == list(expected.shape)
    assert_same(arrays(p.run({f"x{at}": x for at, x in enumerate(operands)})), [expected])


@pytest.mark.parametrize(
    "name",
    ["abs", "acos", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "log", "sign", "sinh", "tan"],
)
def test_functions(name):
    assert_same(arrays(built(name, X)[0].run({"x0": X})), [getattr(np, name)(X)])


def test_literals_and_allocations(target):
    p = migraphx.program()
    main = p.get_main_module()
    buffer = main.add_instruction(migraphx.op("allocate", shape=migraphx.shape(lens=[2])), [])
    filled = main.add_instruction(migraphx.op("fill"), [main.add_literal(np.float32(3)), buffer])
    total = main.add_instruction(migraphx.op("add"), [filled, main.add_literal(array.array("f", [1, 2]))])
    assert main.add_return([total, filled]).inputs() == [total, filled]
    p.compile(migraphx.get_target(target))
    assert [each.tolist() for each in p.run({})] == [[4, 5], [3, 3]]


def test_branches_read_the_modules_around_them(target):
    p = migraphx.program()
    main, outer, negated, kept, other = p.get_main_module(), *map(p.create_module, "abcd")
    flag = migraphx.shape(type="bool", lens=[1], strides=[0])
    first, second = main.add_parameter("first", flag), main.add_parameter("second", flag)
    x = main.add_parameter("x", migraphx.shape(lens=[2]))

    def choose(module, condition, *branches):
        results = module.add_instruction(migraphx.op("if"), [condition], branches)
        module.add_return([module.add_instruction(migraphx.op("get_tuple_elem", index=0), [results])])

    negated.add_instruction(migraphx.op("neg"), [x])
    kept.add_return([x])
    other.add_return([other.add_instruction(migraphx.op("mul"), [x, x])])
    choose(outer, second, negated, kept)
    choose(main, first, outer, other)
    p.compile(migraphx.get_target(target))
    for a, b, expected in [(1, 1, [-2, -3]), (1, 0, [2, 3]), (0, 1, [4, 9])]:
        flags = {"first": migraphx.fill_argument(flag, a), "second": migraphx.fill_argument(flag, b)}
        assert p.run({"x": np.float32([2, 3]), **flags})[0].tolist() == expected


A, B, C = (np.random.default_rng(1).uniform(0.5, 2, dims).astype("float32") for dims in [(3, 2), (4, 3), (4,)])
IMAGES = np.arange(16, dtype=np.float32).reshape(1, 4, 2, 2)
COLUMN = C[:, None, None]


@pytest.mark.parametrize(
    ("name", "options", "operands", "expected"),
    [
        ("gemm", {}, [B, A], B @ A),
        ("gemm", {"alpha": 2.0, "beta": 3, "transA": True, "transB": True}, [A, B, C], 2 * A.T @ B.T + 3 * C),
        (
            "batchnorm",
            {"epsilon": 0.5},
            [IMAGES, C, -C, C, C],
            (IMAGES - COLUMN) / (COLUMN + 0.5) ** 0.5 * COLUMN - COLUMN,
        ),
        (
            "convolution",
            {"paddings": [1, 1], "strides": [2, 2], "dilations": [1, 1], "group": 4},
            [IMAGES, np.ones((4, 1, 2, 2), "float32"), C],
            IMAGES + COLUMN,
        ),
        ("einsum", {"equation": "ij,ki->jk"}, [A, B], (B @ A).T),
    ],
)
def test_macros(name, options, operands, expected):
    macro, p = migraphx.macro(name, **options), migraphx.program()
    main = p.get_main_module()
    main.add_return(main.add_macro(macro, [main.add_literal(x) for x in operands]))
    assert (macro.name(), macro.options()) == (name, options)
    assert_same(arrays(p.run({})), [expected])


def test_a_macro_is_inserted_and_a_return_replaced():
    p, negated = built("neg", A)
    main, [x] = p.get_main_module(), negated.inputs()
    [product] = main.insert_macro(negated, migraphx.macro("gemm"), [main.add_literal(B), x])
    assert list(main).index(product) < list(main).index(negated)
    main.add_return([negated])
    assert main.replace_return([product, negated]).inputs() == [product, negated]
    assert_same(arrays(p.run({"x0": A})), [B @ A, -A])
    with pytest.raises(FusileError, match="cannot stand before"):
        main.insert_macro(product, migraphx.macro("einsum", equation="ij->"), [negated])


def test_autocast_fp8():
    p, _ = built("sub", *[A.astype(ml_dtypes.float8_e4m3fn)] * 2)
    migraphx.autocast_fp8(p)
    by_hand = migraphx.program()
    main = by_hand.get_main_module()
    wide = [main.add_parameter(name, migraphx.shape(lens=A.shape)) for name in ("x1", "x0")]
    y, x = (main.add_instruction(migraphx.op("convert", target_type="fp8e4m3fn_type"), [each]) for each in wide)
    difference = main.add_instruction(migraphx.op("sub"), [x, y])
    main.add_instruction(migraphx.op("convert", target_type="float"), [difference])
    assert p == by_hand != built("sub", A, A)[0] and p.get_parameter_names() == ["x0", "x1"]
    assert p.run({"x0": np.full_like(A, 3.1), "x1": np.ones_like(A)})[0].tolist() == [2] * 6


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_program_in_a_buffer(is_compiled):
    p = parsed()
    if is_compiled:
        p.compile(REF)
    loaded = migraphx.load_buffer(migraphx.save_buffer(p))
    assert (loaded, loaded.is_compiled(), loaded.run(generated(p))) == (p, is_compiled, p.run(generated(p)))


@pytest.mark.parametrize("value", [A, np.float32(2), np.int64([7]), A.astype(ml_dtypes.float8_e5m2), A[:0] > 1])
def test_an_argument_in_a_file(value, tmp_path):
    migraphx.argument.save(saved := migraphx.argument(value), tmp_path / "x.msgpack")
    loaded = migraphx.argument.load(tmp_path / "x.msgpack")
    assert loaded == saved and (not value.size or loaded.get_shape() == saved.get_shape())


def test_a_permutation_gives_strides():
    assert migraphx.shape(lens=[2, 3, 4, 5], permutation=[0, 2, 3, 1]).strides() == [60, 1, 15, 3]


@pytest.mark.parametrize(
    ("name", "attributes", "operands", "expected"),
    [
        ("concat", {}, [A, A], np.concatenate([A, A])),
        ("unsqueeze", {"axes": [0]}, [A], A[None]),
        ("multibroadcast", {"out_lens": [2, 4]}, [C], np.stack([C, C])),
        ("pooling", {"lengths": [2, 2]}, [IMAGES], IMAGES.mean((2, 3), keepdims=True)),
        ("convolution", {}, [IMAGES, IMAGES], (IMAGES**2).sum(keepdims=True)),
    ],
)
def test_an_operators_values_make_it_again(name, attributes, operands, expected):
    values = migraphx.op(name, **attributes).values()
    assert values.items() > attributes.items() and migraphx.op(name, **values) == migraphx.op(name, **attributes)
    for given in (attributes, values):
        p, _ = built(name, *operands, **given)
        assert_same(arrays(p.run({f"x{at}": x for at, x in enumerate(operands)})), [expected])


def test_the_list_of_onnx_operators():
    names = migraphx.get_onnx_operators()
    assert {"Conv", "Mish", "Attention", "GroupQueryAttention"} <= set(names) and "ImageDecoder" not in names


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: migraphx.get_target("fpga"), "no target 'fpga'"),
        (lambda: parsed().compile("cpu"), "comes from `get_target`"),
        (lambda: parsed().run({}), "missing input 'x'"),
        (lambda: parsed().run([]), "a dict from names"),
        (lambda: parsed(map_input_dims={"x": [1]}), "cannot have the dimensions"),
        (lambda: parsed(dim_params={"batch": 2}), "not a shape.dynamic_dimension"),
        (lambda: parsed(parse_model("g (float[] x) => (float[] y) { y = Neg(x) }")), "give its sizes"),
        (lambda: migraphx.quantize_int8(parsed(), REF, ins_names=["add"]), "Only"),
        (lambda: migraphx.quantize_fp8(parsed(), REF), "needs calibration"),
        (lambda: migraphx.load(__file__), "test_migraphx.py"),
        (lambda: migraphx.shape(type="quad"), "not an element type"),
        (lambda: migraphx.generate_argument(migraphx.shape(dyn_dims=[Range(1, 2)])), "is dynamic"),
        (lambda: migraphx.generate_argument([2]), "not a migraphx.shape"),
        (lambda: migraphx.create_argument(migraphx.shape(lens=[2]), [1]), "has 2 elements, not 1"),
        (lambda: migraphx.argument("text"), "buffer of numbers"),
        (lambda: migraphx.argument_from_pointer(migraphx.shape(lens=[2]), 0), "cannot be the address"),
        (lambda: migraphx.macro("absent"), "no macro 'absent'"),
        (lambda: migraphx.load_buffer(b"text"), "The buffer is not a file"),
        (lambda: migraphx.argument.load(__file__), "not a file that Fusile's `argument.save` wrote"),
        (lambda: migraphx.shape(lens=[2, 3], permutation=[0, 0]), "orders all 2"),
        (lambda: built("unsqueeze", X, axes=[0], steps=[2]), "'steps' is taken only at its default"),
        (lambda: migraphx.op("absent"), "no operator 'absent'"),
        (lambda: built("add", X, X[..., :3]), "Error in compute_shape of: add"),
        (lambda: built("reshape", X, dimz=[2]), "Error in compute_shape of: reshape"),
        (lambda: built("pooling", X, mode=7, lengths=[1, 1]), "Error in compute_shape of: pooling"),
        (lambda: built("if", np.array(True)), "two modules"),
        (lambda: migraphx.program().get_main_module().add_return([built("neg", X)[1]]), "not an instruction of this"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FusileError, match=message) as caught:
        mistake()
    assert isinstance(caught.value, RuntimeError)

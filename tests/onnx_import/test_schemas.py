"""Each version of each operator of the default domain, held against the importer that serves it."""

import numpy as np
import onnx
import pytest

import fusile
from fusile.frontends.onnx import importer, reader  # noqa: F401 (loading `importer` registers the importers)
from fusile.frontends.onnx.registry import RETIRED_HINTS, find_importer
from fusile.ir.attributes import check_attribute
from tests.oracle import node_model

SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
PLAIN_VALUES = {"INT": 1, "FLOAT": 0.5, "STRING": "s", "INTS": (1,), "FLOATS": (0.5,), "STRINGS": ("s",)}
# Their schemas allow what has no meaning, or spell a default in another way.
NEEDED = {("Reshape", "shape"), ("LpPool", "kernel_shape")}
RESPELT = {("Clip", "min"), ("Clip", "max"), ("Dropout", "ratio"), ("GridSample", "mode")}


def parameters_for(schema):
    found = find_importer("", schema.name, schema.since_version)
    return found and found.signature.parameters


def hands_attributes_on(schema):
    return any(each.kind is each.VAR_KEYWORD for each in (parameters_for(schema) or {}).values())


def misfits(schema, parameters):
    for name, attribute in schema.attributes.items():
        if name in RETIRED_HINTS and schema.since_version < 7:
            continue
        if (parameter := parameters.get(name)) is None:
            yield from [] if hands_attributes_on(schema) else [f"{name} is unknown"]
            continue
        if attribute.type.name in PLAIN_VALUES and "Value" not in str(parameter.annotation):
            check_attribute(f"{schema.name}.{name}", PLAIN_VALUES[attribute.type.name], parameter.annotation)
        if parameter.default is parameter.empty:
            yield from [] if attribute.required or (schema.name, name) in NEEDED else [f"{name} is needed"]
        elif attribute.default_value.name and (schema.name, name) not in RESPELT:
            default = onnx.helper.get_attribute_value(attribute.default_value)
            if parameter.default != (default.decode() if isinstance(default, bytes) else pytest.approx(default)):
                yield f"{name} is {parameter.default} by default, not {default}"


def test_every_version_is_imported():
    lacking = [schema for schema in SCHEMAS if not parameters_for(schema)]
    assert {each.name for each in lacking if not reader.has_standard_function(each.name, each.since_version)} == {
        "ImageDecoder"
    }


def test_importers_take_each_attribute_with_its_type_and_default():
    served = [(schema, parameters) for schema in SCHEMAS if (parameters := parameters_for(schema))]
    assert len(served) > 400
    assert [f"{each[0].name} {each[0].since_version}: {misfit}" for each in served for misfit in misfits(*each)] == []


def recurrent(gates, functions):
    feeds = [np.ones((1, 1, 1), np.float32), *[np.ones((1, gates, 1), np.float32)] * 2]
    activations = {"activations": ["Affine"] * functions}
    return feeds, activations | dict.fromkeys(["activation_alpha", "activation_beta"], (0.5,) * functions)


BYTES, ONE = np.ones((1, 1, 2), np.uint8), (np.float32(1), np.uint8(0))
SAMPLES = {
    "RNN": recurrent(1, 1),
    "GRU": recurrent(3, 2),
    "LSTM": recurrent(4, 3),
    "ConvInteger": ([BYTES, BYTES], {}),
    "QLinearConv": ([BYTES, *ONE, BYTES, *ONE, *ONE], {}),
    "Constant": ([], {}),
}
TENSOR = onnx.numpy_helper.from_array(np.array([0]))
VALUES = {"direction": "reverse", "auto_pad": "NOTSET", "kernel_shape": [2], "pads": [0, 0], "value": TENSOR}
VALUES["sparse_value"] = onnx.helper.make_sparse_tensor(TENSOR, TENSOR, [1])


@pytest.mark.parametrize(
    "schema", list(filter(hands_attributes_on, SCHEMAS)), ids=lambda schema: f"{schema.name}-{schema.since_version}"
)
def test_attributes_that_a_signature_does_not_name_are_taken(schema):
    arrays, own = SAMPLES[schema.name]
    feeds = {f"x{at}": np.asarray(data) for at, data in enumerate(arrays)}
    values = {name: (VALUES | own).get(name, PLAIN_VALUES.get(a.type.name)) for name, a in schema.attributes.items()}
    for attributes in [dict([each]) for each in values.items()] if schema.name == "Constant" else [values]:
        model = node_model(schema.name, feeds, opset=schema.since_version, **attributes)
        assert fusile.compile(model, "ref").run(feeds)[0].size == 1

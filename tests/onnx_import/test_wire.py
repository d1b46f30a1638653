"""The parser that leaves weights out of the message, against the protobuf library."""

import io

import onnx
import pytest
from google.protobuf.message import DecodeError

from fusile.frontends.onnx.wire import parse_model
from tests.networks import bert


def parsed(data):
    model = onnx.ModelProto()
    for place, raw_data in parse_model(io.BytesIO(data), len(data), model).items():
        model.graph.initializer[place].raw_data = raw_data.tobytes()
    return model


def test_a_message_in_several_parts_is_merged():
    data = bert().model.SerializeToString() * 2
    assert parsed(data) == onnx.ModelProto.FromString(data)


def test_mutations_parse_as_the_library_parses_them(rng):
    model = bert().model
    del model.graph.node[2:]
    for tensor in model.graph.initializer:
        tensor.raw_data = tensor.raw_data[:8]
    whole, agreed = model.SerializeToString(), 0
    for place in rng.integers(0, len(whole), 500):
        data = whole[:place] + bytes([rng.integers(256)]) + whole[place + rng.integers(3) :]
        try:
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            with pytest.raises((DecodeError, ValueError)):
                parsed(data)
        else:
            assert parsed(data) == expected
            agreed += 1
    assert agreed > 50

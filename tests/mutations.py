"""Damage to models and to program texts, drawn from a `random.Random`."""

import re

import numpy as np
import onnx

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 65, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.3, 1e30, float("inf"), float("nan")]
_TOKEN = re.compile(r"\w+|\s+|.")
_WORDS = [*map(str, INTEGERS), "1e999", "None", "''", "[]", "()", "...", "True", "0.5", "n", "main", "\0", "\n", "*"]


def mutated_bytes(data, random):
    at = random.randrange(len(data))
    return data[:at] + random.randbytes(random.choice([0, 1, 1, 1, 2])) + data[at + random.choice([0, 1, 1, 1, 9]) :]


def mutated_text(text, random):
    """One word or number becomes another, or any token is dropped or doubled."""
    tokens = _TOKEN.findall(text)
    words = [at for at, token in enumerate(tokens) if token[0].isalnum()]
    if random.random() < 0.2:
        tokens[random.randrange(len(tokens))] *= random.choice([0, 2])
    else:
        tokens[random.choice(words)] = random.choice([random.choice(_WORDS), tokens[random.choice(words)]])
    return "".join(tokens)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part)


def mutated_model(model, random):
    """A copy in which one field, at any depth, is changed. It is still a well-formed protocol buffer."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    fields = list(_fields(model))
    names = [getattr(owner, field.name) for owner, field in fields if field.name in ("name", "op_type")]

    def scalar(field, old):
        if field.type == field.TYPE_STRING:
            return random.choice(["", *names])
        if field.type == field.TYPE_BYTES:
            word = np.int64(random.choice(INTEGERS)).tobytes()
            return random.choice([old[:-1], word + old[8:], old[:-8] + word])
        if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            return random.choice(FLOATS)
        if field.enum_type:
            return random.choice(field.enum_type.values).number
        return random.choice(INTEGERS) if field.type == field.TYPE_INT64 else random.randrange(27)

    owner, field = random.choice(
        [(owner, field) for owner, field in fields if field.is_repeated or not field.message_type]
    )
    value = getattr(owner, field.name)
    if not field.is_repeated:
        setattr(owner, field.name, scalar(field, value))
    elif field.message_type or random.random() < 0.4:
        at = random.randrange(len(value))
        value.append(value[at]) if random.random() < 0.5 else value.pop(at)
    else:
        value[random.randrange(len(value))] = scalar(field, value[0])
    return model

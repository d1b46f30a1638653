"""The one kind of exception that a user's mistake can raise."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name from a model cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class FusileError(RuntimeError):
    """A model, program, input or option that Fusile cannot accept. The message names the cause.

    It is a RuntimeError because that is what programs written for MIGraphX catch.
    """

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class NotAModel(FusileError):
    """A file that is damaged, or of another kind than ONNX."""


class MissingCompanion(FusileError):
    """A model's external data is not beside it. Whoever downloaded the model can fetch that too."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message)
        self.location = location


class OperandError(FusileError):
    """An operator met a bad value in one of its operands, which the evaluator traces back to an input."""

    def __init__(self, message: str, operand: int = 0) -> None:
        super().__init__(message)
        self.operand = operand

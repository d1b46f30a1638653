"""ONNX Runtime's exceptions."""

from fusile.errors import FusileError


class InvalidArgument(FusileError):
    """A call's inputs or output names do not fit the model."""


class NoSuchFile(FusileError):
    """The model's file does not exist."""


class InvalidProtobuf(FusileError):
    """The file is damaged, or is no ONNX model."""


class InvalidGraph(FusileError):
    """The model is malformed, or needs an operator that Fusile lacks."""


class Fail(FusileError):
    """A node's operands do not fit together, or a call was terminated."""


class RuntimeException(FusileError):
    """A node failed during a call."""


class NotImplemented(FusileError):
    """An option that Fusile cannot honour."""


class EPFail(FusileError):
    """Never raised, since a provider that cannot run is skipped. Applications name it in their handlers."""

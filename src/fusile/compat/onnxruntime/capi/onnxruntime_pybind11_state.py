"""ONNX Runtime's exceptions."""

from fusile.errors import FusileError


class InvalidArgument(FusileError):
    """A call's inputs or output names do not fit the model."""

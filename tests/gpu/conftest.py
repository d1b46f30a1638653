import pytest

from fusile.targets.gpu.runtime.device import Device


@pytest.fixture
def place():
    """Where PyTorch keeps what the target calls device memory."""
    return "cpu" if Device().arch.interpreted else "cuda"


@pytest.fixture
def kernels_of():
    """The names of the kernels that a call launches."""

    def names(engine, feeds):
        events = []
        engine._trace(feeds, events.append)
        ops = (getattr(event.instruction.op, "op", event.instruction.op) for event in events)
        return [op.anchor.op.name if getattr(op, "anchor", None) else op.name for op in ops]

    return names

import pytest
import torch

from fusile.compat._dynamo import boundary


@pytest.fixture(autouse=True)
def _fresh_pytorch():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


@pytest.fixture
def engines(monkeypatch):
    """A list that grows by each engine that the back end builds."""
    built, build = [], boundary.build_engine
    monkeypatch.setattr(boundary, "build_engine", lambda *job: built.append(build(*job)) or built[-1])
    return built

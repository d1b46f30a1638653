import os

import numpy as np
import pytest

import fusile.api

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(params=["ref", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by each variant that is compiled."""
    modules, compile_module = [], fusile.api.compile_module
    monkeypatch.setattr(fusile.api, "compile_module", lambda *job: modules.append(job[1]) or compile_module(*job))
    return modules


def pytest_addoption(parser):
    parser.addoption("--suite-target", default="ref", help="the target on which tests/onnx_suite runs")

import os

import numpy as np
import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(params=["ref", "cpu"])
def target(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption("--suite-target", default="ref", help="the target on which tests/onnx_suite runs")

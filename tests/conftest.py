import os
from functools import partial

import numpy as np
import pytest

import fusile.api
from tests.programs import WIDTHS, compile_for, compile_for_gpu

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["FUSILE_CACHE_MB"] = "0"  # the cache's own tests turn it on


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_cache(tmp_path_factory):
    os.environ["FUSILE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def on_gpu(config):
    return config.getoption("--suite-target") == "gpu"


def pytest_ignore_collect(collection_path, config):
    suite = config.getoption("--suite-target")
    return (
        collection_path.name in ("applications", "export", "gpu", "pytorch") and collection_path.name != suite
    ) or None


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", ["gpu"] if on_gpu(metafunc.config) else ["ref", "cpu"], indirect=True)
    suite = metafunc.config.getoption("--suite-target")
    if "compiled" in metafunc.fixturenames:
        metafunc.parametrize("compiled", [suite] if suite in ("gpu", "export") else WIDTHS, indirect=True)


@pytest.fixture
def target(request):
    return request.param


@pytest.fixture
def compiled(request, compiled_once):
    """Compiles for the CPU at each vector width, for the GPU, or as a library for Arm."""
    return partial(compile_for, isa=WIDTHS[request.param]) if request.param in WIDTHS else compiled_once


@pytest.fixture
def compiled_once(request):
    if request.config.getoption("--suite-target") == "export":
        from tests.export.library import ARM, Library

        return partial(Library, system=ARM, cpu="neoverse-v1")
    return compile_for_gpu if on_gpu(request.config) else compile_for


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
    parser.addoption(
        "--suite-target", default="ref", help="the target on which tests/onnx_suite runs; with gpu, all tests"
    )

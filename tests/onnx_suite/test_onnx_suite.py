"""The onnx package's own tests, through `fusile.backend`. `--suite-target` picks the target."""

import re
import warnings

import onnx.backend.test
import pytest

import fusile.backend

EXCLUDED = {
    "training|_(adagrad|adam|gradient|momentum)_": "Fusile does not train",
    "^test_image_decoder_": "decoding images is left to the caller",
    "^test_ai_onnx_ml_": "operators of another domain",
    "^test_(bernoulli|random)": "the expected values come from NumPy's random stream",
}


class Suite(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, rtol, atol, model_dir=None):
        """The original takes the items of a sequence for lists, so it fails on a scalar one."""
        assert len(outputs) == len(ref_outputs)
        for expected, actual in zip(ref_outputs, outputs, strict=True):
            if isinstance(expected, list):
                cls.assert_similar_outputs(expected, actual, rtol, atol)
            else:
                super().assert_similar_outputs([expected], [actual], rtol, atol)


def load_tests_by_name():
    """All but the "real" models, which are downloaded or unpacked into the home directory."""
    with warnings.catch_warnings(action="ignore"):
        groups = Suite(fusile.backend).test_cases
    del groups["OnnxBackendRealModelTest"]
    return {name: test for group in groups.values() for name, test in vars(group).items() if name.endswith("_cpu")}


TESTS = load_tests_by_name()


@pytest.mark.parametrize("name", TESTS, ids=lambda name: name.removeprefix("test_").removesuffix("_cpu"))
def test_onnx_suite(name, pytestconfig):
    for pattern, reason in EXCLUDED.items():
        if re.search(pattern, name):
            pytest.skip(reason)
    TESTS[name](None, target=pytestconfig.getoption("suite_target"))

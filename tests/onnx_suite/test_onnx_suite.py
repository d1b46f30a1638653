"""The onnx package's own tests, through `fusile.backend`. `--suite-target` picks the target."""

import re
import warnings

import onnx.backend.test
import pytest

import fusile.backend

EXCLUDED = {
    "^test_(adagrad|adam|gradient|(nesterov_)?momentum|batchnorm.*training_mode)_": "training",
    "^test_image_decoder_": "decoding images is left to the caller",
    "^test_flexattention(?!.*_expanded)": "a preview",
    "^test_(bernoulli|random|training_dropout(?!_zero_ratio))": "the expected values come from NumPy's random stream",
    "^test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it has no pads, yet expects the overhang of ceil_mode to count as padding; ONNX Runtime fails it too"
    ),
}

# Where a test asks for more than its own graph can give.
TOLERANCES = {
    # Its zeros are differences of sums in the hundreds, so they hold the rounding of whoever computed them.
    "^test_(dft|stft)": {"atol": 1e-4},
    # Each of a dozen nodes rounds to float16, and the default is a single unit in the last place.
    "^test_attention_.*fp16_expanded": {"rtol": 2e-3},
    # At a gate of -4, 1 + erf cancels to a thousand units in the last place of erf, so a single one is too many.
    "^test_geglu": {"atol": 1e-6},
    # These graphs compute log(1 + tiny), which is 0 in their type, but expect log1p(tiny).
    "^test_logsoftmax_small_log_probability_.*_expanded(_ver18)?_cpu": {"atol": 1e-4},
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
    tolerances = next((found for pattern, found in TOLERANCES.items() if re.search(pattern, name)), {})
    TESTS[name](None, target=pytestconfig.getoption("suite_target"), **tolerances)

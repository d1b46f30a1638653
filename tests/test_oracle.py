import numpy as np
import pytest

from tests.oracle import assert_same


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1e9, 1e9, 1.001], [1e9, 1e9, 1]), ([1e6, 0.001], [1e6, 0]), ([1e-9, 2e-9], [1e-9, 1e-9]), ([1e-9], [0])],
)
def test_no_element_hides_behind_a_larger_one(actual, expected):
    with pytest.raises(AssertionError):
        assert_same(np.float32(actual), np.float32(expected))

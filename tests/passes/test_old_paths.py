import pickle

import pytest

from fusile import passes

MODULES = {
    "AllocationModel": "allocation_model",
    "eliminate_dead_code": "runner",
    "merge_common_subexpressions": "merge_common",
    "run_passes": "runner",
}


@pytest.mark.parametrize("name", passes.__all__)
def test_a_pass_opens_from_a_pickle_of_the_first_release(name):
    pickled = f"cfusile.passes.{MODULES.get(name, name)}\n{name}\n.".encode()
    assert pickle.loads(pickled) is getattr(passes, name)

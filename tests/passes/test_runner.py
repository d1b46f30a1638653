import pytest

from fusile import Shape, passes
from fusile.passes.runner import PassFailure
from tests.programs import program


def reorder(module):
    _, first, second, _ = module
    module.move(second, before=first)


def corrupt(module):
    module.results[0].shape = Shape("float32", [3])


@pytest.mark.parametrize(("faulty", "cause"), [(reorder, "does not stand before it"), (corrupt, "has the shape")])
def test_validation_names_the_pass_at_fault(faulty, cause):
    main, seen = program("main(x: f32[2]):\n return exp(neg(x))").main, []
    with pytest.raises(PassFailure, match=f"'{faulty.__name__}' broke the program.*{cause}"):
        passes.run_passes(
            main, [passes.simplify, faulty, passes.fuse], validate=True, observe=lambda name, _: seen.append(name)
        )
    assert seen == ["simplify"]


def test_validation_refuses_a_write_to_the_callers_array():
    with pytest.raises(PassFailure, match="overwrites a parameter"):
        passes.run_passes(program("main(x: f32[2]):\n return inplace.neg(x)").main, [passes.specialize], validate=True)

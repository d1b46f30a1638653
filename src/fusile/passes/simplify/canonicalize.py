"""Bringing a program into its canonical form."""

from fusile.ir.module import Module
from fusile.passes.rewriting import rewrite
from fusile.passes.runner import takes_module
from fusile.passes.simplify.affine_rules import AFFINE_RULES
from fusile.passes.simplify.algebra_rules import ALGEBRA_RULES
from fusile.passes.simplify.fold_constants import fold_constant
from fusile.passes.simplify.indexing_rules import INDEXING_RULES
from fusile.passes.simplify.merge_common import merge_common_subexpressions
from fusile.passes.simplify.padding_rules import PADDING_RULES
from fusile.passes.simplify.view_rules import VIEW_RULES

_RULES = (fold_constant, *VIEW_RULES, *ALGEBRA_RULES, *AFFINE_RULES, *INDEXING_RULES, *PADDING_RULES)


@takes_module
def simplify(module: Module) -> None:
    """Rewrites, folds constants and merges common subexpressions until nothing changes."""
    while True:
        merge_common_subexpressions(module)
        if not rewrite(module, _RULES):
            return

"""Assertions about the contents of tensors."""

from fusile.builder.value import Value
from fusile.frontends.torch.registry import imports
from fusile.frontends.torch.site import Site
from fusile.ir.dtypes import BOOL, INT64
from fusile.ir.guards import Guard


@imports("_assert_async.msg")
def check(site: Site, condition: Value, message: str) -> list[Value]:
    [holds] = site.sizes(condition.astype(BOOL).astype(INT64).reshape())
    site.assume(Guard(holds, "==", 1, message.rstrip(".").replace("{", "{{").replace("}", "}}")))
    return []

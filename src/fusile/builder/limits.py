"""How much work the import of a model may take."""

from dataclasses import dataclass

from fusile.errors import FusileError

MAX_NODES = 1_000_000


class OverLimit(FusileError):
    """No other way to import the model would help, so none is tried."""


def check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise OverLimit(f"The model has more than {MAX_NODES:,} nodes once its functions and loops are expanded.")


@dataclass
class NodeCounter:
    """For what a look at the model cannot foresee: unrolled loops, and bodies that are imported more than once."""

    nodes: int = 0

    def add(self, nodes: int) -> None:
        self.nodes += nodes
        check_count(self.nodes)

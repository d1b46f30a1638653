"""Adding up many floats without losing their digits."""

from fusile.targets.common.values import V


def compensated_add(total: V, lost: V, term: V) -> tuple[V, V]:
    """One step of Kahan's summation: the new total, and what its rounding has lost. An infinite total stays so."""
    owed = term + lost
    rounded = total + owed
    return rounded, (rounded - rounded).is_nan().select(0, owed - (rounded - total))

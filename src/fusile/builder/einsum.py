"""Einsum, as a series of matrix products."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusile.builder.context import Context
from fusile.builder.value import Value, iota
from fusile.errors import FusileError
from fusile.ir.dims import Size, product, typical
from fusile.ir.guards import Guard

Labels = list[str]  # a letter, or for an axis under the ellipsis its distance from the ellipsis's end


_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """A tensor with a label on each axis."""

    value: Value
    labels: Labels

    def sizes(self, labels: Iterable[str]) -> list[Size]:
        """An axis that the term lacks has size 1."""
        return [self.value.dims[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def grouped(self, *groups: Iterable[str]) -> Value:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return self.value.transpose(*order).reshape(*(product(self.sizes(group)) for group in groups))

    def arranged(self, labels: Labels) -> Value:
        return self.grouped(*([label] for label in labels))

    def without(self, axes: Sequence[int]) -> "Term":
        return Term(self.value.squeeze(*axes), [label for axis, label in enumerate(self.labels) if axis not in axes])

    def summed_to(self, kept: set[str]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Term(self.value.sum(*axes), self.labels).without(axes) if axes else self

    def diagonal(self) -> "Term":
        """The elements at which the axes of one label have the same index."""
        repeated = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if repeated is None:
            return self
        first, second = [axis for axis, label in enumerate(self.labels) if label == repeated][:2]
        square = self.value.move_axis(second, first + 1)
        size = square.dims[first]
        flat = square.reshape(*square.dims[:first], size * size, *square.dims[first + 2 :])
        labels = self.labels[:second] + self.labels[second + 1 :]
        return Term(flat.gather(iota(size) * (size + 1), first), labels).diagonal()


def einsum(context: Context, *operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, operands)
    # An axis of size 1 broadcasts, as does one that is not there.
    terms = [term.without([axis for axis, dim in enumerate(term.value.dims) if dim == 1]) for term in inputs]
    sizes: dict[str, Size] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.dims, strict=True):
            name = repr(label) if label.isalpha() else "the ellipsis"
            context.assume(Guard(sizes.setdefault(label, size), "==", size, f"{name} stands for sizes {{}} and {{}}"))
    terms = [term.diagonal() for term in terms]

    def needed_beside(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(term.labels for at, term in enumerate(terms) if at not in pair))

    def cost(pair: tuple[int, int]) -> int:
        return typical(product(sizes[label] for label in {*terms[pair[0]].labels, *terms[pair[1]].labels}))

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _contract(terms[first], terms[second], needed_beside(pair))
        del terms[second]
    return terms[0].summed_to(set(output)).arranged(output)


def _contract(a: Term, b: Term, kept: set[str]) -> Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not depth:
        return Term(a.arranged(labels) * b.arranged(labels), labels)
    stacks = [[label] for label in batch]
    result = a.grouped(*stacks, rows, depth) @ b.grouped(*stacks, depth, columns)
    return Term(result.reshape(*result.dims[:-2], *a.sizes(rows), *b.sizes(columns)), labels)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Term], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(subscripts := left.split(",")) != len(operands):
        raise FusileError(f"the equation {equation!r} does not fit {len(operands)} inputs")
    terms = []
    for text, operand in zip(subscripts, operands, strict=True):
        labels = _labels(text, operand.rank - len(text.replace("...", "")))
        if len(labels) != operand.rank:
            raise FusileError(f"the subscripts {text!r} do not fit {operand.shape}")
        terms.append(Term(operand, labels))
    counts = Counter(label for term in terms for label in term.labels)
    implicit = "..." + "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    output = _labels(right if arrow else implicit, sum(not label.isalpha() for label in counts))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise FusileError(f"the result {right!r} repeats a letter, or has one that no input has")
    return terms, output


def _labels(subscripts: str, ellipsis_rank: int) -> Labels:
    if not (found := _SUBSCRIPTS.fullmatch(subscripts)):
        raise FusileError(f"subscripts are letters with at most one ellipsis, unlike {subscripts!r}")
    before, ellipsis, after = found.groups()
    return [*before, *map(str, range(ellipsis_rank if ellipsis else 0, 0, -1)), *after]

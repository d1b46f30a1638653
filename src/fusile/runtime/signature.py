"""Checking a call at sizes that have not been seen, which a decoder makes for each token."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.errors import FusileError
from fusile.ir.evaluate import check_guards
from fusile.ir.guards import Guard, WrongGuess
from fusile.ir.inputs import TensorInfo, bind_sizes, checked_inputs
from fusile.ir.shape import Shape


class Signature:
    """Of inputs that are declared alike and given alike, as a decoder's caches are, one stands for all."""

    def __init__(self, inputs: Sequence[TensorInfo]) -> None:
        self.inputs = inputs
        self._places = {name: place for place, (name, _) in enumerate(inputs)}
        first: dict[Shape, int] = {}
        self._groups = [first.setdefault(shape, place) for place, (_, shape) in enumerate(inputs)]

    def checked(self, feeds: Mapping[str, Any]) -> list[Any]:
        """As `checked_inputs`."""
        if type(feeds) is dict and feeds.keys() == self._places.keys():
            values = [feeds[name] for name in self._places]
            distinct = ((self.inputs[place].shape, values[place]) for place in self._distinct(values))
            if all(type(value) is np.ndarray and shape.admits(value) for shape, value in distinct):
                return values
        return checked_inputs(self.inputs, feeds)

    def sizes(self, values: Sequence[Any], guards: Iterable[Guard], fitted: Sequence[TensorInfo]) -> dict[str, int]:
        """The symbols' values in a call that is known to fit `fitted`.

        Raises WrongGuess if this signature or the guards rule that call out.
        """
        places = self._distinct(values)
        narrower = {self.inputs[place]: values[place] for place in places if self.inputs[place] != fitted[place]}
        try:
            checked_inputs(list(narrower), {name: value for (name, _), value in narrower.items()})
        except FusileError as error:
            raise WrongGuess(str(error)) from None
        sizes: dict[str, int] = {}
        bind_sizes([self.inputs[place] for place in places], [values[place] for place in places], sizes)
        check_guards(guards, sizes)
        return sizes

    def _distinct(self, values: Sequence[Any]) -> list[int]:
        first: dict[object, int] = {}
        for place, (group, x) in enumerate(zip(self._groups, values, strict=True)):
            first.setdefault((group, x.shape, x.dtype) if type(x) is np.ndarray else place, place)
        return list(first.values())

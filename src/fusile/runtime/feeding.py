"""What happens to a caller's inputs before they are checked."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from fusile.ir.dtypes import Array
from fusile.runtime.executable import Intake


class Feeding(NamedTuple):
    intake: Intake | None
    defaults: Mapping[str, Array]  # the model's own values of the weights that are inputs too

    def __call__(self, inputs: Mapping[str, Any], carried: Container[str] = ()) -> Mapping[str, Any]:
        """An input that a stream has `carried` over needs no default."""
        if not isinstance(inputs, Mapping):
            return inputs  # for the check to refuse
        if self.intake:
            inputs = {name: self.intake(value) for name, value in inputs.items()}
        return {**{name: data for name, data in self.defaults.items() if name not in carried}, **inputs}

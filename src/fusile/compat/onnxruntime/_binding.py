"""Inputs and outputs that are given once, and serve many calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusile.compat.onnxruntime._description import NodeArg
from fusile.compat.onnxruntime._values import ElementType, OrtValue, borrowed, check_host
from fusile.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from fusile.ir.dtypes import Array
from fusile.ir.shape import Shape

_WORTH_A_CHECK = 1 << 16  # bytes; a smaller result is copied sooner than its buffer is checked


class Session(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...


class IOBinding:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._input_names = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}  # None leaves an output's memory to the session
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InvalidArgument(f"The model has no input {name!r}; it takes {sorted(self._input_names)}.")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._value)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_host(device_type)
        self.bind_cpu_input(name, borrowed(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_host(device_type)
        if buffer_ptr is None:
            self._buffers[name], self._results[name] = None, OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError("An output that is bound to an address needs its `element_type` and its `shape`.")
        else:
            self.bind_ortvalue_output(name, OrtValue(borrowed(buffer_ptr, element_type, shape)))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(each) if each.is_tensor() else each._value for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A call has ended when it returns."""

    def synchronize_outputs(self) -> None:
        """A call has ended when it returns."""

    def _fill(self, run: Callable[[list[str], dict[str, Any], dict[str, Array]], list[Any]]) -> None:
        if not self._buffers:
            raise InvalidArgument("No output is bound.")
        arrays = {name: buffer.numpy() for name, buffer in self._buffers.items() if buffer is not None}
        direct = _apart(arrays, self._inputs.values())
        results = dict(zip(self._buffers, run(list(self._buffers), self._inputs, direct), strict=True))
        for name, buffer in self._buffers.items():
            if buffer is None:
                self._results[name] = OrtValue(results[name])
            else:
                _deliver(name, results[name], buffer.numpy())


def _apart(buffers: dict[str, Array], inputs: Iterable[Any]) -> dict[str, Array]:
    """The buffers that kernels may write, since no input and no other buffer lies in their memory."""
    if all(buffer.nbytes < _WORTH_A_CHECK for buffer in buffers.values()):
        return {}
    given: list[Any] = [x._value if type(x) is OrtValue else x for x in inputs]
    if not all(isinstance(x, np.ndarray) for x in given):
        return {}
    starts, ends = np.array([byte_bounds(x) for x in (*buffers.values(), *given)], np.uint64).T[:, None]
    overlaps = ((starts < ends.T) & (ends > starts.T)).sum(axis=1)  # each counts itself
    return {name: buffer for (name, buffer), count in zip(buffers.items(), overlaps, strict=False) if count == 1}


def _deliver(name: str, result: Array, buffer: Array) -> None:
    if (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
        raise InvalidArgument(f"Output {name!r} is {Shape.of(result)}, but it is bound to {Shape.of(buffer)}.")
    if result is not buffer:
        buffer[...] = result

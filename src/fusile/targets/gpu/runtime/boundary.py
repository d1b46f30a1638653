"""The inputs and results that lie on the device, where kernels read and write them with no copy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusile.ir.builtins import Parameter, Return
from fusile.ir.dims import value_of
from fusile.ir.module import Instruction
from fusile.ir.shape import Shape
from fusile.ops.cache import Append
from fusile.ops.memory import unwrapped
from fusile.ops.sizes import Sizes
from fusile.passes.memory.aliases import Aliases
from fusile.runtime.schedule import Location, Schedule
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.runtime.device import Device, DeviceTensor


def _is_cache(at: Instruction) -> bool:
    """A stream's, as a parameter or as a result."""
    appended = any(isinstance(reader.op, Append) and reader.inputs[0] is at for reader in at.readers)
    return appended or isinstance(at.op, Append)


def _is_lengths(at: Instruction) -> bool:
    """A stream's last result. The host knows it, and need not wait for it."""
    returns = (reader.inputs for reader in at.readers if isinstance(reader.op, Return))
    return isinstance(unwrapped(at.op), Sizes) and any(x[-1] is at and any(map(_is_cache, x)) for x in returns)


def is_resident(at: Instruction, offload_copy: bool) -> bool:
    """Of a parameter or a result."""
    fits = type(at.shape) is Shape and at.dtype in TYPES
    return fits and (not offload_copy or _is_cache(at) or _is_lengths(at))


class Boundary:
    def __init__(self, schedule: Schedule, offload_copy: bool) -> None:
        module, aliases = schedule.module, Aliases.of(schedule.module)
        self._parameters = list(module.parameters.values())
        self._inputs = {
            at: region for at, region in zip(self._parameters, schedule.inputs, strict=True) if region is not None
        }
        self._supplied: dict[int, Instruction] = {}
        self.locations: dict[int, Location] = {}
        """Of the results on the device, by their place."""
        self.lengths = {place: at for place, at in enumerate(module.results) if _is_lengths(at)}
        self.caches = {place for place, at in enumerate(module.results) if _is_cache(at)}
        for place, (at, (location, supplied)) in enumerate(zip(module.results, schedule.results, strict=True)):
            if not is_resident(at, offload_copy):
                continue
            if isinstance((root := aliases.root[at]).op, Parameter):
                region = self._inputs.setdefault(root, schedule.regions + place)
                location = Location(region, aliases.offset[at] * at.dtype.itemsize)
            if location:
                self.locations[place] = location
                self._supplied |= {location.region: at} if supplied else {}
        self.regions = {*self._inputs.values(), *self._supplied}
        self.whole = self.caches | {place for place in self.locations if schedule.results[place].supplied}
        """The results that are all of a region."""
        self._donated = {
            at for at in self._inputs if isinstance(at.op, Parameter) and at.op.donated and not _is_cache(at)
        }

    def tensors(
        self, device: Device, arguments: Sequence[Any], sizes: Mapping[str, int]
    ) -> Iterator[tuple[int, DeviceTensor]]:
        """For each of its regions, in one call."""
        for at, value in zip(self._parameters, arguments, strict=True):
            if at in self._inputs:
                tensor = device.laid_out(value, at.shape.order)
                if tensor is value and at in self._donated and _is_shared(tensor, arguments):
                    (tensor := device.empty(at.dtype, value.shape, at.shape.order)).assign(value)
                yield self._inputs[at], tensor
        for region, at in self._supplied.items():
            yield region, device.empty(at.dtype, [value_of(dim, sizes) for dim in at.dims])


def _is_shared(tensor: DeviceTensor, arguments: Sequence[Any]) -> bool:
    return sum(isinstance(other, DeviceTensor) and tensor.may_share_memory(other) for other in arguments) > 1

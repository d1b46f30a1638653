"""An executable as data, and back, with no pass run and no plan timed. The kernels come from Triton, or its cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusile.runtime.bodies import Body, hosted_bodies
from fusile.runtime.executable import Executable
from fusile.runtime.schedule import Schedule
from fusile.targets.gpu.codegen import jit
from fusile.targets.gpu.runtime.device import Device
from fusile.targets.gpu.runtime.executable import GpuExecutable


@dataclass(frozen=True)
class GpuForm:
    device: Device
    build: Callable[[Schedule, Mapping[int, Body], bool, dict[str, int]], GpuExecutable]
    threads: int = 1

    @property
    def machine(self) -> Sequence[str | int]:
        return self.device.name, self.device.arch.backend, self.device.arch.generation, jit.VERSION

    def freeze(self, executable: Executable) -> Any:
        assert isinstance(executable, GpuExecutable)
        bodies = [self.freeze(executable.bodies[id(body)].executable) for body, _ in hosted_bodies(executable.schedule)]
        return executable.schedule, bodies, executable.offload_copy, dict(executable.workspace.tuner.winners)

    def thaw(self, frozen: Any) -> GpuExecutable:
        schedule, inner, offload_copy, winners = frozen
        pairs = zip(hosted_bodies(schedule), inner, strict=True)
        return self.build(
            schedule, {id(body): Body(self.thaw(each)) for (body, _), each in pairs}, offload_copy, winners
        )

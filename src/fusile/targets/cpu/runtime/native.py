"""An executable as data, and back, with no pass run and no code generated."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from fusile.runtime.bodies import Body, hosted_bodies
from fusile.runtime.executable import Executable
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import LLVM_VERSION, Library, adopt
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.pool import worker_objects
from fusile.targets.cpu.runtime.workspace import Threads


@dataclass(frozen=True)
class CpuForm:
    isa: Isa
    crew: Threads

    @property
    def threads(self) -> int:
        return self.crew.seats

    @property
    def machine(self) -> Sequence[str | int]:
        return *astuple(self.isa), *LLVM_VERSION

    def freeze(self, executable: Executable) -> Any:
        assert isinstance(executable, CpuExecutable)
        bodies = [self.freeze(executable.bodies[id(body)].executable) for body, _ in hosted_bodies(executable.schedule)]
        return executable.schedule, executable.image, executable.library.objects, bodies, worker_objects()

    def thaw(self, frozen: Any) -> CpuExecutable:
        schedule, image, objects, inner, workers = frozen
        adopt(workers)
        pairs = zip(hosted_bodies(schedule), inner, strict=True)
        bodies = {id(body): Body(self.thaw(each)) for (body, _), each in pairs}
        return CpuExecutable(schedule, image, Library(objects), bodies, self.crew)

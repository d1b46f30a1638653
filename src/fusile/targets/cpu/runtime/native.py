"""An executable as data, and back, with no pass run and no code generated."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from fusile.ir.module import Module
from fusile.ir.op import ControlOp
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Executable
from fusile.targets.cpu.codegen.isa import Isa
from fusile.targets.cpu.codegen.jit import LLVM_VERSION, Library, adopt
from fusile.targets.cpu.runtime.executable import CpuExecutable
from fusile.targets.cpu.runtime.pool import Pool, pool_objects
from fusile.targets.cpu.runtime.steps import Step


@dataclass(frozen=True)
class CpuForm:
    isa: Isa
    threads: int
    pool: Callable[[], Pool]  # making one needs code, which `thaw` supplies

    @property
    def machine(self) -> Sequence[str | int]:
        return *astuple(self.isa), *LLVM_VERSION

    def freeze(self, executable: Executable) -> Any:
        assert isinstance(executable, CpuExecutable)
        module = executable.module
        place = {at: index for index, at in enumerate(module)}
        return {
            "module": module,
            "steps": [(place[step.instruction], *step[1:]) for step in executable.steps],
            "regions": [place[at] for at in executable.regions],
            "objects": executable.library and executable.library.objects,
            "bodies": [self.freeze(executable.bodies[id(body)].executable) for body in _bodies(module)],
            "pool": pool_objects(),
        }

    def thaw(self, frozen: Any) -> CpuExecutable:
        adopt(frozen["pool"])
        module, instructions = frozen["module"], list(frozen["module"])
        bodies = zip(_bodies(module), frozen["bodies"], strict=True)
        return CpuExecutable(
            module,
            [Step(instructions[place], *rest) for place, *rest in frozen["steps"]],
            {instructions[place]: region for region, place in enumerate(frozen["regions"])},
            frozen["objects"] and Library(frozen["objects"]),
            {id(body): self._body(body, inner) for body, inner in bodies},
            self.pool(),
        )

    def _body(self, module: Module, frozen: Any) -> Body:
        return Body(module, lambda _: self.thaw(frozen))


def _bodies(module: Module) -> list[Module]:
    return [body for at in module if isinstance(at.op, ControlOp) for body in at.op.modules]

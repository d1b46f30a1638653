"""A schedule, with a problem for each of its launches."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any

from fusile.ir.dims import terms_of
from fusile.ir.evaluate import check_guards
from fusile.ir.op import Op
from fusile.ops.memory import unwrapped
from fusile.runtime.bodies import Body
from fusile.runtime.executable import BoundCall, Destinations, Tracer
from fusile.runtime.host import host_steps_of
from fusile.runtime.schedule import Check, Choose, Launch, Repeat, Schedule, Step, in_runs
from fusile.targets.gpu.kernels.writing import Argument, Problem
from fusile.targets.gpu.runtime.interpreter import Action, Fork, Interpreter, Rounds
from fusile.targets.gpu.runtime.steps import KernelRun, KernelStep
from fusile.targets.gpu.runtime.tuning import Tuner
from fusile.targets.gpu.runtime.workspace import Workspace

_VECTOR_BYTES = 16


class GpuExecutable:
    def __init__(
        self, schedule: Schedule, tuner: Tuner, bodies: Mapping[int, Body], tf32: bool, offload_copy: bool
    ) -> None:
        """`bodies` go by the identity of their modules."""
        self.module, self.schedule, self.bodies = schedule.module, schedule, bodies
        self._arch, self._tf32, self._offload_copy = tuner.device.arch, tf32, offload_copy
        self._constant, self._fault_words = {region for _, region in schedule.literals}, 0
        self.problems: dict[tuple[Op, tuple[Argument, ...]], Problem] = {}
        unchecked = dropwhile(lambda step: isinstance(step, Check), schedule.steps)  # `bind` makes the first checks
        self._actions = self._grouped(list(unchecked))
        self.workspace = Workspace(tuner, schedule.literals, self._fault_words)
        tuner.kernels((problem for problem in self.problems.values() if not problem.symbols), {})

    def _grouped(self, steps: Sequence[Step]) -> list[Action]:
        def action(step: Step | list[Launch]) -> Action:
            match step:
                case list():
                    return KernelRun(list(map(self._kernel_step, step)))
                case Repeat(at, condition, body):
                    return Rounds(at, condition, self._grouped(body))
                case Choose(at, condition, then, otherwise):
                    return Fork(at, condition, self._grouped(then), self._grouped(otherwise))
            return step

        return list(map(action, in_runs(steps)))

    def _kernel_step(self, launch: Launch) -> KernelStep:
        at, tensors = launch.instruction, launch.tensors
        arguments = tuple(
            Argument(x.shape, all(n % _VECTOR_BYTES == 0 for _, n in terms_of(offset)), region in self._constant)
            for x, (region, offset) in tensors
        )
        if (key := (unwrapped(at.op), arguments)) not in self.problems:
            self.problems[key] = Problem(*key, self._arch, self._tf32)
        self._fault_words += (words := 2 * len(at.inputs))
        return KernelStep(at, self.problems[key], [location for _, location in tensors], self._fault_words - words)

    @property
    def host_steps(self) -> list[str]:
        return host_steps_of(self.schedule, self.bodies.values())

    def bind(self, sizes: Mapping[str, int]) -> BoundCall:
        check_guards(self.module.guards, sizes)
        return partial(self._call, sizes)

    def _call(
        self,
        sizes: Mapping[str, int],
        arguments: Sequence[Any],
        tracer: Tracer | None = None,
        into: Destinations | None = None,
    ) -> list[Any]:
        """Calls take turns: on the host by a lock, and on the device by waiting for the stream of the one before."""
        workspace = self.workspace
        with workspace.lock, workspace.device.turn(workspace.last_stream, workspace.blocks.values()) as stream:
            workspace.last_stream = stream
            call = Interpreter(self.schedule, workspace, self.bodies, self._offload_copy, sizes, arguments, tracer)
            call.run(self._actions)
            return call.results()

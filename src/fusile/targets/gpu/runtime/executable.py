"""A schedule, with a problem for each of its launches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any

from fusile.ir.dims import Size, terms_of
from fusile.ir.evaluate import check_guards, fresh_copy
from fusile.ir.op import Op
from fusile.ir.shape import Shape
from fusile.ops.memory import CopyFromDevice, unwrapped
from fusile.runtime.bodies import Body
from fusile.runtime.executable import BoundCall, Destinations, Tracer
from fusile.runtime.host import host_steps_of
from fusile.runtime.schedule import Check, Choose, Exchange, Launch, Repeat, Reserve, Schedule, Step, in_runs, walk
from fusile.targets.gpu.kernels.writing import Argument, Problem
from fusile.targets.gpu.runtime.boundary import Boundary, is_resident
from fusile.targets.gpu.runtime.device import VECTOR_BYTES, DeviceTensor
from fusile.targets.gpu.runtime.interpreter import Action, Fork, Interpreter, Rounds
from fusile.targets.gpu.runtime.steps import KernelRun, KernelStep
from fusile.targets.gpu.runtime.tuning import Tuner
from fusile.targets.gpu.runtime.workspace import Workspace


class GpuExecutable:
    def __init__(
        self, schedule: Schedule, tuner: Tuner, bodies: Mapping[int, Body], tf32: bool, offload_copy: bool
    ) -> None:
        """`bodies` go by the identity of their modules."""
        self.module, self.schedule, self.bodies = schedule.module, schedule, bodies
        self._arch, self._tf32, self.offload_copy = tuner.device.arch, tf32, offload_copy
        self._constant, self._fault_words = {region for _, region in schedule.literals}, 0
        self._boundary = Boundary(schedule, offload_copy)
        self._moving = self._boundary.regions | set(_moving_blocks(schedule))
        self.problems: dict[tuple[Op, tuple[Argument, ...]], Problem] = {}
        unchecked = dropwhile(lambda step: isinstance(step, Check), schedule.steps)  # `bind` makes the first checks
        self._actions = self._grouped(list(unchecked))
        if not offload_copy:
            self._actions = _cut_after_lookups(self._actions)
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
        arguments = tuple(self._argument(x.shape, *location) for x, location in tensors)
        if (key := (unwrapped(at.op), arguments)) not in self.problems:
            self.problems[key] = Problem(*key, self._arch, self._tf32)
        self._fault_words += (words := 2 * len(at.inputs))
        return KernelStep(at, self.problems[key], [location for _, location in tensors], self._fault_words - words)

    def _argument(self, shape: Shape, region: int, offset: Size) -> Argument:
        aligned = all(factor % VECTOR_BYTES == 0 for _, factor in terms_of(offset))
        return Argument(shape, aligned, region in self._constant, region in self._moving or not isinstance(offset, int))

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
        with workspace.lock, workspace.device.turn(workspace.last_stream, workspace.memories()) as stream:
            workspace.last_stream = stream
            tensors = dict(self._boundary.tensors(workspace.device, arguments, sizes))
            workspace.lent = {region: x.tensor for region, x in tensors.items()}
            try:
                call = Interpreter(self.schedule, workspace, self.bodies, sizes, arguments, tracer)
                call.finish(self._actions)
                return self._results(call, tensors)
            finally:
                workspace.lent = {}

    def _results(self, call: Interpreter, tensors: Mapping[int, DeviceTensor]) -> list[Any]:
        """A copy from the device goes to the caller as it is, but only once."""
        boundary, results, taken = self._boundary, [], set()
        for place, (at, (location, _)) in enumerate(zip(self.module.results, self.schedule.results, strict=True)):
            if place in boundary.lengths:
                results.append(unwrapped(at.op).substituted(call.sizes).evaluate())
                continue
            if home := boundary.locations.get(place):
                value = tensors[home.region] if place in boundary.whole else call.tensor(home, at.shape).copy()
            elif isinstance(at.op, CopyFromDevice) and at not in taken:
                value = call.host.values[at]
                taken.add(at)
            else:
                value = fresh_copy(call.host.value(at, location, call.sizes))
                value = self.workspace.device.upload(value) if is_resident(at, self.offload_copy) else value
            results.append(value.tensor if isinstance(value, DeviceTensor) and place not in boundary.caches else value)
        return results


def _moving_blocks(schedule: Schedule) -> Iterator[int]:
    for step, _ in walk(schedule.steps):
        if isinstance(step, Exchange):
            yield from step.blocks
        elif isinstance(step, Reserve) and not isinstance(step.size, int):
            yield step.block


def _cut_after_lookups(actions: Sequence[Action]) -> list[Action]:
    """The call has to learn whether an index was bad, but it need not wait for the kernels after the last lookup."""
    for place, run in reversed(list(enumerate(actions))):
        if isinstance(run, KernelRun) and run.lookups:
            end = run.steps.index(run.lookups[-1]) + 1
            parts = (KernelRun(steps) for steps in (run.steps[:end], run.steps[end:]) if steps)
            return [*actions[:place], *parts, *actions[place + 1 :]]
    return list(actions)

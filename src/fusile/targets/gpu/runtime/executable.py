"""A lowered module as a schedule of kernel runs, copies and host steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby

from fusile.ir.builtins import Buffer, Literal, Parameter, Place, Return
from fusile.ir.dims import ceil_divide, static, terms_of
from fusile.ir.evaluate import check_guards
from fusile.ir.module import Instruction, Module
from fusile.ir.op import ControlOp, Op
from fusile.ops.memory import CopyFromDevice, operands_of, results_of, unwrapped
from fusile.passes.memory.aliases import Aliases
from fusile.runtime.bodies import Body
from fusile.runtime.executable import Launch
from fusile.runtime.host_steps import host_steps_of
from fusile.targets.gpu.kernels.writing import Argument, Problem, has_kernel
from fusile.targets.gpu.runtime.custom import is_device_custom
from fusile.targets.gpu.runtime.launcher import call
from fusile.targets.gpu.runtime.steps import KernelRun, Location, Step
from fusile.targets.gpu.runtime.tuning import Tuner
from fusile.targets.gpu.runtime.workspace import Workspace

_VECTOR_BYTES, _WEIGHT_ALIGNMENT = 16, 256


class GpuExecutable:
    def __init__(
        self, module: Module, tuner: Tuner, compile_body: Callable[[Module], Body], tf32: bool, offload_copy: bool
    ) -> None:
        self.module, self.device, self.offload_copy = module, tuner.device, offload_copy
        self.aliases = Aliases.of(module)
        self.bodies = {
            id(body): compile_body(body) for at in module if isinstance(at.op, ControlOp) for body in at.op.modules
        }
        self._weights: dict[Instruction, int] = {}
        self._weight_bytes = self._fault_words = 0
        self._problems: dict[tuple[Op, tuple[Argument, ...]], Problem] = {}
        steps = {at: self._step(at, tf32) for at in module if _is_kernel(at)}
        for at in module:
            if is_device_custom(at) or isinstance(at.op, CopyFromDevice):
                for operand in at.inputs:
                    self.location(operand)
        self.schedule = list(self._schedule(steps))
        self.workspace = Workspace(tuner, self._weight_bytes, self._fault_words)
        for at, start in self._weights.items():
            self.device.view(self.workspace.blocks[None], start, at.shape).assign(at.op.evaluate())
        tuner.kernels((problem for problem in self._problems.values() if not problem.symbols), {})

    def _step(self, at: Instruction, tf32: bool) -> Step:
        tensors = (*results_of(at), *operands_of(at))
        locations = [self.location(tensor) for tensor in tensors]
        arguments = tuple(
            Argument(tensor.shape, all(factor % _VECTOR_BYTES == 0 for _, factor in terms_of(offset)), block is None)
            for tensor, (block, offset) in zip(tensors, locations, strict=True)
        )
        if (key := (unwrapped(at.op), arguments)) not in self._problems:
            self._problems[key] = Problem(*key, self.device.arch, tf32)
        self._fault_words += (words := 2 * len(at.inputs))
        return Step(at, self._problems[key], locations, self._fault_words - words)

    def location(self, value: Instruction) -> Location:
        """A literal gets its place among the weights when it is first asked for."""
        root, offset = self.aliases.root[value], self.aliases.offset[value] * value.dtype.itemsize
        if isinstance(root.op, Place):
            return Location(root.inputs[0], root.op.start + offset)
        if root not in self._weights:
            self._weights[root] = self._weight_bytes
            self._weight_bytes += static(ceil_divide(root.shape.bytes, _WEIGHT_ALIGNMENT)) * _WEIGHT_ALIGNMENT
        return Location(None, self._weights[root] + offset)

    def _schedule(self, steps: Mapping[Instruction, Step]) -> Iterator[KernelRun | Instruction]:
        """Arenas are set up before the run of kernels that they stand in, so as not to split it."""
        passive = Parameter | Literal | Place | Return
        acting = [at for at in self.module if not at.viewed and not isinstance(at.op, passive)]
        for _, group in groupby(acting, key=lambda at: at in steps or isinstance(at.op, Buffer)):
            members = list(group)
            yield from (at for at in members if at not in steps)
            if run := [steps[at] for at in members if at in steps]:
                yield KernelRun(run)

    @property
    def host_steps(self) -> list[str]:
        return host_steps_of(self.module, _is_kernel, self.bodies.values())

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        return partial(call, self, sizes, check_guards(self.module.guards, sizes))


def _is_kernel(at: Instruction) -> bool:
    return at.op.writes_into is not None and has_kernel(at)

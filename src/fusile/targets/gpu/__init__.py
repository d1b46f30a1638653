"""The GPU target: generated Triton kernels, replayed as graphs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fusile import passes as shared  # here `passes` is a folder of this package
from fusile.errors import FusileError
from fusile.ir.dtypes import FLOAT32
from fusile.ir.module import Instruction, Module
from fusile.ops.memory import CopyFromDevice
from fusile.passes.memory.inplace import default_priority
from fusile.passes.quantize.fold_quantization import fold_quantization
from fusile.passes.runner import Pass
from fusile.passes.simplify.project_early import project_early
from fusile.runtime.bodies import Body, hosted_bodies
from fusile.runtime.schedule import Schedule
from fusile.targets import Limits, Options, compile_module
from fusile.targets.common.control_flow import is_plain_control
from fusile.targets.common.find_attention import find_attention
from fusile.targets.common.pipeline import FIRST_PASSES, gets_buffer, last_passes
from fusile.targets.common.scheduling import Scheduler
from fusile.targets.gpu.codegen.value import TYPES
from fusile.targets.gpu.kernels.writing import has_kernel
from fusile.targets.gpu.passes.arrange_weights import arrange_weights
from fusile.targets.gpu.passes.narrow_products import multiply_bytes, pack_nibbles
from fusile.targets.gpu.passes.pad_channels import pad_channels
from fusile.targets.gpu.passes.spell_out_blends import spell_out_blends
from fusile.targets.gpu.runtime.peaks import measure_limits

try:
    from fusile.targets.gpu.runtime.boundary import is_resident
    from fusile.targets.gpu.runtime.custom import is_device_custom
    from fusile.targets.gpu.runtime.device import Device
    from fusile.targets.gpu.runtime.executable import GpuExecutable
    from fusile.targets.gpu.runtime.native import GpuForm
    from fusile.targets.gpu.runtime.tuning import THOROUGH_CANDIDATES, USUAL_CANDIDATES, Tuner
except ModuleNotFoundError as missing:
    raise FusileError(f"The gpu target needs {missing.name}. Install it with: pip install 'fusile[gpu]'") from missing


def _kernels_only(at: Instruction, operand: int) -> float:
    return default_priority(at, operand) if has_kernel(at) else 0


def fuse_attention(module: Module) -> None:
    find_attention(module, has_kernel, lambda scoring, softmax: has_kernel(scoring))


def _has_launch(at: Instruction) -> bool:
    return at.op.writes_into is not None and has_kernel(at)


def _reads_device(at: Instruction) -> bool:
    return isinstance(at.op, CopyFromDevice) or is_device_custom(at)


_controls = partial(is_plain_control, holds=TYPES.__contains__)
SCHEDULER = Scheduler(_has_launch, _controls, inspects=False, reads_device=_reads_device)
MEMORY = shared.AllocationModel("device", True, gets_buffer(has_kernel, TYPES), is_device_custom, _controls)


class Target:
    def __init__(self, options: Options, device: Device | None = None, candidates: int | None = None) -> None:
        self.options, self.device = options, device or Device()
        self.intake = None if options.offload_copy else self.device.adopt
        timed = THOROUGH_CANDIDATES if options.tune else USUAL_CANDIDATES
        self.candidates = candidates or (1 if self.device.arch.interpreted else timed)
        self.native = GpuForm(self.device, self._executable)

    def measure_limits(self) -> Limits | None:
        if self.device.arch.interpreted:
            return None
        narrow = self.options.narrow_type
        return measure_limits(partial(compile_module, self._inner()), FLOAT32 if narrow is None else narrow)

    def passes(self) -> list[Pass]:
        return self._passes(partial(is_resident, offload_copy=self.options.offload_copy))

    def passes_for(self, module: Module) -> list[Pass]:
        return self.passes()

    def _body_passes(self, on_device: bool) -> list[Pass]:
        return self._passes(lambda at: on_device)

    def _passes(self, resident: Callable[[Instruction], bool]) -> list[Pass]:
        return [
            *FIRST_PASSES,
            spell_out_blends,
            fold_quantization,
            multiply_bytes,
            shared.rewrite_quantization,
            shared.simplify,
            project_early,
            shared.merge_products,
            *self.options.precision_passes(),
            pack_nibbles,
            shared.choose_layouts,
            pad_channels,
            arrange_weights,
            fuse_attention,
            partial(shared.fuse, fusible=has_kernel),
            *last_passes(replace(MEMORY, resident=resident), self._body_passes, _kernels_only),
        ]

    def _inner(self) -> "Target":
        """For modules that the host calls with NumPy's arrays."""
        return Target(replace(self.options, observe=None, offload_copy=True), self.device, self.candidates)

    def load(self, module: Module, outer: Sequence[str] = ()) -> GpuExecutable:
        schedule = SCHEDULER.schedule(module, outer)
        bodies = {id(body): Body(self._inner().load(body, known)) for body, known in hosted_bodies(schedule)}
        return self._executable(schedule, bodies, self.options.offload_copy, {})

    def _executable(
        self, schedule: Schedule, bodies: Mapping[int, Body], offload_copy: bool, winners: dict[str, int]
    ) -> GpuExecutable:
        tuner = Tuner(self.device, self.candidates, winners)
        try:
            return GpuExecutable(schedule, tuner, bodies, self.options.precision == "tf32", offload_copy)
        except MemoryError as error:
            raise FusileError(f"There is not enough memory for this model: {error}.") from None

"""Memory, streams and graph capture. This is all that Fusile asks of PyTorch."""

import ctypes
import statistics
import threading
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
import triton

from fusile.errors import FusileError
from fusile.ir.dims import all_static
from fusile.ir.dtypes import INT64, Array, DType
from fusile.ir.inputs import DeviceArray
from fusile.ir.shape import Order, Shape
from fusile.targets.gpu.codegen.arch import INTERPRETER, Arch, switched_off
from fusile.targets.gpu.codegen.jit import is_interpreting
from fusile.targets.gpu.codegen.value import TYPES, stored_type

Memory: TypeAlias = torch.Tensor  # of bytes, or a caller's dense tensor
Work = Callable[[], None]

_TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in TYPES}
_NUMPY_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_CAPTURING = threading.Lock()  # PyTorch's streams come from a pool, so devices may share one
VECTOR_BYTES = 16  # the alignment that lets a thread move the most at once
_GRAIN = 64  # bytes; any type divides it


def in_turn(launches: Sequence[Work]) -> Work:
    def work() -> None:
        for launch in launches:
            launch()

    return work


class DeviceTensor(DeviceArray):
    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in _NUMPY_TYPES:
            raise FusileError(f"A device tensor cannot have the type {tensor.dtype}; pass a NumPy array.")
        self.tensor, self.dtype, self.shape = tensor, _NUMPY_TYPES[tensor.dtype], tuple(tensor.shape)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype)
        _over(array).copy_(self.tensor)
        return np.asarray(array, dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> "DeviceTensor":
        return DeviceTensor(self.tensor[index])

    def copy(self) -> "DeviceTensor":
        return DeviceTensor(self.tensor.clone(memory_format=torch.contiguous_format))

    def clear(self) -> None:
        self.tensor.zero_()

    def may_share_memory(self, other: "DeviceTensor") -> bool:
        a, b = self.tensor.untyped_storage(), other.tensor.untyped_storage()
        return bool(a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes())

    def assign(self, value: "Array | DeviceTensor") -> None:
        self.tensor.copy_(
            value.tensor if isinstance(value, DeviceTensor) else _over(np.require(value, None, ["C", "W", "A"]))
        )


def _over(array: Array) -> torch.Tensor:
    """By way of integers, since PyTorch does not know NumPy's bfloat16."""
    flat = array.reshape(-1).view(f"i{array.itemsize}")
    return torch.from_numpy(flat).view(_TORCH_TYPES[array.dtype]).view(array.shape)


class Device:
    """The GPU that is current when it is made. Under Triton's interpreter, host memory stands in for it."""

    def __init__(self, absent: Arch | None = None) -> None:
        """Kernels can be compiled for an `absent` GPU, but not launched."""
        self._is_gpu = not (absent or is_interpreting())
        if not self._is_gpu:
            self.arch = absent or replace(INTERPRETER, off=switched_off())
            self.name, self._place = "the host", torch.device("cpu")
            return
        if not torch.cuda.is_available():
            raise FusileError(
                f"PyTorch {torch.__version__} finds no GPU. Install a driver, and PyTorch's build for CUDA or ROCm. "
                "To run the gpu target slowly without one, set TRITON_INTERPRET=1."
            )
        self._place = torch.device("cuda", torch.cuda.current_device())
        card, driver = torch.cuda.get_device_properties(self._place), triton.runtime.driver.active
        kind, shared = driver.get_current_target(), driver.utils.get_device_properties(self._place.index)
        self.arch = Arch(
            kind.backend,
            kind.arch,
            kind.warp_size,
            card.multi_processor_count,
            shared["max_shared_mem"],
            self._place.index,
            switched_off(),
        )
        self.name, self._cache_bytes = card.name, card.L2_cache_size
        self._capturing = torch.cuda.Stream(self._place)

    def allocate(self, size: int) -> Memory:
        """Zeroed bytes."""
        try:
            with torch.inference_mode(False):  # or they could not be written outside it
                return torch.zeros((size // _GRAIN + 1) * _GRAIN, dtype=torch.uint8, device=self._place)
        except RuntimeError as error:
            raise MemoryError(f"{self.name} cannot allocate {size} bytes") from error

    def empty(self, dtype: DType, dims: Sequence[int], order: Order | None = None) -> DeviceTensor:
        """A tensor for the caller to keep."""
        try:
            axes = range(len(dims)) if order is None else order
            return DeviceTensor(torch.empty_permuted(dims, [*axes], dtype=_TORCH_TYPES[dtype], device=self._place))
        except RuntimeError as error:
            raise MemoryError(f"{self.name} cannot allocate a tensor of {list(dims)}") from error

    def laid_out(self, value: Array | DeviceTensor, order: Order) -> DeviceTensor:
        """As a kernel takes it: on this device, aligned, and dense in this order. It is copied only if it is not."""
        if isinstance(value, DeviceTensor):
            x = value.tensor
            if x.device == self._place and x.data_ptr() % VECTOR_BYTES == 0 and x.permute(order).is_contiguous():
                return value
        (copy := self.empty(value.dtype, value.shape, order)).assign(value)
        return copy

    def send(self, words: Sequence[int], memory: Memory) -> None:
        """Without a wait. PyTorch does not reuse pinned memory before the copies from it are done."""
        staged = torch.tensor(words, dtype=torch.int64, pin_memory=self._is_gpu)
        memory.view(torch.int64)[: len(words)].copy_(staged, non_blocking=True)

    def borrow(self, address: int, size: int) -> Memory:
        """Bytes that someone else has allocated on this device, and keeps alive."""
        if not size:
            return self.allocate(0)
        if not self._is_gpu:
            return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=torch.uint8)
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._place)

    def mailbox(self, words: int) -> tuple[Memory, Array]:
        """Host memory that kernels can write, and that is read without a copy."""
        memory = torch.zeros(words * INT64.itemsize, dtype=torch.uint8, pin_memory=self._is_gpu)
        return memory, memory.numpy().view(INT64)

    def view(self, memory: Memory, offset: int, shape: Shape) -> DeviceTensor:
        flat = memory.as_strided([memory.numel()], [1]).view(torch.uint8)
        typed = flat[: len(flat) - len(flat) % shape.dtype.itemsize].view(_TORCH_TYPES[shape.dtype])
        start = typed.storage_offset() + (offset // shape.dtype.itemsize if shape.elements else 0)
        strides = [abs(stride) for stride in all_static(shape.strides)]  # a reversed axis of size 1 counts as packed
        return DeviceTensor(typed.as_strided(all_static(shape.dims), strides, start))

    def pointer(self, memory: Memory, offset: int, dtype: DType) -> object:
        """A kernel's argument. The interpreter wants a tensor, for its type."""
        if self.arch.interpreted:
            return memory[max(offset, 0) :].view(_TORCH_TYPES[stored_type(dtype)])
        return memory.data_ptr() + offset

    def upload(self, array: Array) -> DeviceTensor:
        return DeviceTensor(_over(np.array(array, order="C")).to(self._place))

    def adopt(self, value: Any) -> Any:
        """Takes a tensor through DLPack, which makes the current stream wait for its producer."""
        if isinstance(value, torch.Tensor):
            return DeviceTensor(value.detach() if value.requires_grad else value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return DeviceTensor(torch.from_dlpack(value))
        return value

    @contextmanager
    def turn(self, previous: object, blocks: Iterable[Memory]) -> Iterator[object]:
        """Makes this GPU current, and gives the caller's stream, which waits for what was put on `previous`."""
        if not self._is_gpu:
            yield None
            return
        with torch.cuda.device(self._place.index):
            stream = torch.cuda.current_stream(self._place.index)
            if isinstance(previous, torch.cuda.Stream) and stream != previous:
                stream.wait_stream(previous)
                for memory in blocks:
                    memory.record_stream(stream)  # once freed, it is not reused while this stream needs it
            yield stream

    @contextmanager
    def in_order_with(self, handle: int) -> Iterator[None]:
        """Orders the work within as if it were on a foreign stream. It is not, so that stream may be destroyed."""
        if not self._is_gpu:
            yield
            return
        ours, theirs = torch.cuda.current_stream(self._place), torch.cuda.get_stream_from_external(handle, self._place)
        ours.wait_stream(theirs)
        yield
        theirs.wait_stream(ours)

    def synchronize_all(self) -> None:
        if self._is_gpu:
            torch.cuda.synchronize(self._place)

    def synchronize(self) -> None:
        if self._is_gpu:
            torch.cuda.current_stream(self._place.index).synchronize()

    def mark(self) -> Work:
        """A function that waits for what is on the stream by now, and for nothing that comes later."""
        if not self._is_gpu:
            return lambda: None
        wait: Work = torch.cuda.current_stream(self._place.index).record_event().synchronize
        return wait

    def capture(self, work: Work) -> Work:
        """One graph of the kernels that `work` launches. None of them runs yet."""
        if not self._is_gpu or "graphs" in self.arch.off:
            return work
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.inference_mode(False), torch.cuda.stream(self._capturing):
            graph.capture_begin(capture_error_mode="relaxed")  # the garbage collector may free a graph meanwhile
            try:
                work()
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

    def elapsed(self, work: Work) -> float:
        """Runs `work` once, with nothing of its own in the cache."""
        if not self._is_gpu:
            return timeit.timeit(work, number=1)
        return self._timed(work, 1)[0]

    def seconds(self, work: Work, rounds: int = 5) -> float:
        """The median time of `work` as a graph, each time with the cache filled with something else."""
        return statistics.median(self._timed(self.capture(work), rounds + 1)[1:])

    def _timed(self, work: Work, rounds: int) -> list[float]:
        other = self.allocate(4 * self._cache_bytes)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)]
        for start, end in events:
            other.view(torch.int64).max()  # reading leaves nothing to write back; meanwhile the host runs ahead
            start.record()
            work()
            end.record()
        self.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]

"""The GPU's streams, graphs and pinned memory, and a stand-in for it that runs on the CPU."""

import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.backends.gpu.dispatch.kernel_set import KernelSet
from runtime.backends.gpu.plan import Card
from runtime.backends.gpu.torch_ops import reference
from runtime.errors import ModelError
from runtime.machine import read_machine

Copies = list[tuple[Tensor, Tensor]]  # target and source

_DRIVER_BYTES = 768 << 20
_OLDEST_CAPABILITY = (8, 0)


class Upload:
    """Copies that run beside the kernels. The stand-in's are done at once."""

    def seconds(self) -> float | None:
        """That they took, or None until they are done."""
        return 0.0


@dataclass(frozen=True)
class _CudaUpload(Upload):
    start: Any
    end: Any

    def seconds(self) -> float | None:
        return self.start.elapsed_time(self.end) / 1e3 if self.end.query() else None


class Device:
    """The stand-in. Work is done at once, but a recording replays on a thread of its own."""

    can_record = True
    has_link = False  # which reads host memory while the CPU does

    def __init__(self, kernels: KernelSet = reference) -> None:
        self.kernels = kernels
        self.place = torch.device("cpu")
        self._thread = ThreadPoolExecutor(1, "runtime-device")
        self._replay: Future[None] | None = None

    def card(self) -> Card:
        return Card("torch on the CPU", read_machine().available_memory // 2, 0)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds all other calls."""
        yield

    def shared(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Zeroed host memory that kernels can read and write."""
        return torch.zeros(shape, dtype=dtype)

    def landing(self, *shape: int) -> Tensor:
        """Floats in host memory, for `download`. Those of freed ones are used again."""
        return torch.empty(shape)

    def download(self, target: Tensor, source: Tensor) -> None:
        """Copies after all the work started so far, and returns at once."""
        before = self._replay

        def copy() -> None:
            if before:
                before.result()
            target.copy_(source)

        self._replay = self._thread.submit(copy)

    def pin(self, tensors: Iterable[Tensor]) -> bool:
        """Lets the device read this host memory in place, until `close`. Says whether it can."""
        return True

    def upload(self, work: Callable[[], None], after: Any) -> Upload:
        """What `work` launches starts once the mark `after` is reached."""
        work()
        return Upload()

    def mark(self) -> Any:
        """Stands for the end of all kernels launched so far."""

    def wait_for(self, upload: Upload) -> None:
        """Holds back later kernels."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that starts `work` and returns at once."""

        def replay() -> None:
            self._replay = self._thread.submit(work)

        return replay

    def record_piece(self, work: Callable[[], None]) -> Callable[[], None]:
        """Likewise, of work that never waits for the host, and that other work will follow."""
        return work

    def is_idle(self) -> bool:
        return self._replay is None or self._replay.done()

    def synchronize(self) -> None:
        replay, self._replay = self._replay, None
        if replay:
            replay.result()

    def close(self) -> None:
        self._thread.shutdown()


class Cuda(Device):
    has_link = True

    def __init__(self, index: int) -> None:
        """Raises ModelError, with the reason, if that GPU cannot be used."""
        if not torch.cuda.is_available():
            built = torch.version.cuda is not None
            raise ModelError("torch finds no usable GPU" if built else "this torch has no CUDA")
        if index >= (count := torch.cuda.device_count()):
            raise ModelError(f"there is no cuda:{index}; the last GPU is cuda:{count - 1}")
        if torch.cuda.get_device_capability(index) < _OLDEST_CAPABILITY:
            name = torch.cuda.get_device_name(index)
            raise ModelError(f"the {name} is too old: compute capability 8.0 is needed")
        from runtime.backends.gpu import kernels

        self.kernels = kernels
        self.place = torch.device("cuda", index)
        # A replay that blocked would wait for experts that its own thread has yet to compute.
        self.can_record = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") == "0"
        self._cuda: Any = torch.cuda
        self._pinned: list[int] = []
        self._first_recording: torch.cuda.CUDAGraph | None = None
        try:
            self._stream = self._cuda.Stream(index)
            self._uploads = self._cuda.Stream(index, priority=-1)  # for a kernel that copies
        except RuntimeError as error:
            raise ModelError(f"cuda:{index} cannot start: {str(error).splitlines()[0]}") from None

    def card(self) -> Card:
        free, _ = torch.cuda.mem_get_info(self.place)
        return Card(torch.cuda.get_device_name(self.place), free, _DRIVER_BYTES)

    @contextmanager
    def active(self) -> Iterator[None]:
        # `torch.cuda.stream` takes twice as long, in every step.
        with torch.cuda.device(self.place.index):
            before = torch.cuda.current_stream(self.place.index)
            torch.cuda.set_stream(self._stream)
            try:
                yield
            finally:
                torch.cuda.set_stream(before)

    def shared(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def landing(self, *shape: int) -> Tensor:
        return torch.empty(shape, pin_memory=True)

    def download(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def pin(self, tensors: Iterable[Tensor]) -> bool:
        for start, end in _page_spans(tensors):
            if int(self._cuda.cudart().cudaHostRegister(start, end - start, 0)):
                with suppress(RuntimeError):  # the next launch reports that error, and clears it
                    torch.zeros(1, device=self.place)
                logging.getLogger("runtime").warning(
                    "warning: not all experts could be pinned in memory, which slows prefill"
                )
                return False
            self._pinned.append(start)
        return True

    def upload(self, work: Callable[[], None], after: Any) -> Upload:
        if after:
            self._uploads.wait_event(after)
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(self._uploads):
            start.record(self._uploads)
            work()
            end.record(self._uploads)
        return _CudaUpload(start, end)

    def mark(self) -> Any:
        return self._stream.record_event()

    def wait_for(self, upload: Upload) -> None:
        assert isinstance(upload, _CudaUpload)
        self._stream.wait_event(upload.end)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # One runs at a time and leaves nothing in its temporaries, so all share the first one's.
        pool = self._first_recording.pool() if self._first_recording else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._first_recording = self._first_recording or graph
        return graph.replay

    record_piece = record

    def is_idle(self) -> bool:
        return bool(self._stream.query())

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._uploads.synchronize()

    def close(self) -> None:
        with suppress(RuntimeError):  # a GPU that has failed has nothing more to give back
            self.synchronize()
            self._first_recording = None
            while self._pinned:
                self._cuda.cudart().cudaHostUnregister(self._pinned.pop())
            torch.cuda.empty_cache()


def copy_all(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source, non_blocking=True)


def count_gpus() -> int:
    return torch.cuda.device_count()


def _page_spans(tensors: Iterable[Tensor]) -> list[list[int]]:
    """Whole pages that cover the tensors. No page can be pinned twice."""
    spans: list[list[int]] = []
    for address, nbytes in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        start = address // mmap.PAGESIZE * mmap.PAGESIZE
        end = -(-(address + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        if spans and start < spans[-1][1]:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    return spans

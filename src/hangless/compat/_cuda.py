"""CUDA streams, events and graph capture."""

from __future__ import annotations

import bisect
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _patches
from hangless.system._locks import process_lock

# By device and address.
_streams: dict[tuple[int, int], Any] = {}
_MAX_CAPTURES_KEPT = 10_000


def has_gpus() -> bool:
    """Whether NCCL has a GPU to run on. It leaves CUDA uninitialised, so that the program may still fork."""
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def current_device() -> int:
    return torch.cuda.current_device()


def current_stream(device: int) -> tuple[int, Any]:
    """The current stream's address and object. The object is cached, since making it takes microseconds."""
    address = torch._C._cuda_getCurrentRawStream(device)
    key = device, address
    stream = _streams.get(key)
    if stream is None:
        stream = torch.cuda.current_stream(device)
        _streams[key] = stream
    return address, stream


def new_event() -> Any:
    return torch.cuda.Event()


def is_capturing() -> bool:
    """Whether this thread's current stream is being recorded into a graph."""
    return torch.cuda.is_current_stream_capturing()


def with_thread_state(run: Callable[[], Any], stream: Any) -> Callable[[], Any]:
    """Wraps `run` so that another thread runs it on `stream`, and with this thread's autograd modes."""
    is_inference = torch.is_inference_mode_enabled()
    has_grad = torch.is_grad_enabled()

    def run_there() -> Any:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream), torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            return run()

    return run_there


def barrier_tensor(device: int) -> torch.Tensor:
    """A tensor of one element, for the all-reduce that serves as a barrier."""
    return torch.zeros(1, device=torch.device("cuda", device))


class Captures:
    """Counts the captures of CUDA graphs in this process.

    While any thread captures a graph, to query an event from another thread would ruin the capture.
    """

    def __init__(self) -> None:
        self.lock = process_lock()
        """Guards the counts. Whoever queries events holds it meanwhile, so that no capture can begin."""
        self.under_way = 0
        self.begun = 0
        """How many captures have begun so far."""
        self._edges: list[int] = []
        """When capturing began and when it ended, in turn, in nanoseconds on the wall clock."""

    def were_under_way_at(self, time_ns: float) -> bool:
        return bisect.bisect(self._edges, time_ns) % 2 == 1

    def wrap_begin(self, capture_begin: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(capture_begin)
        def counted(*args: Any, **named: Any) -> Any:
            with self.lock:  # Waits for a query that has begun.
                if not self.under_way:
                    self._edges = [*self._edges[-2 * _MAX_CAPTURES_KEPT :], time.time_ns()]
                self.under_way += 1
                self.begun += 1
            try:
                return capture_begin(*args, **named)
            except BaseException:
                self._count_end()
                raise

        return counted

    def wrap_end(self, capture_end: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(capture_end)
        def counted(*args: Any, **named: Any) -> Any:
            try:
                return capture_end(*args, **named)
            finally:
                self._count_end()

        return counted

    def _count_end(self) -> None:
        with self.lock:
            if self.under_way == 1:
                self._edges.append(time.time_ns())
            # The capture may have begun before the patch was made, or not at all.
            self.under_way = max(0, self.under_way - 1)


@functools.cache
def captures() -> Captures:
    """The process's one counter of captures. The first call patches `CUDAGraph` to feed it."""
    counter = Captures()
    _patches.CAPTURE_BEGIN.install(counter.wrap_begin(_patches.CAPTURE_BEGIN.current()))
    _patches.CAPTURE_END.install(counter.wrap_end(_patches.CAPTURE_END.current()))
    return counter


def is_nccl_options(options: object) -> bool:
    """Whether these are the options of torch's NCCL backend, which not every build of torch has."""
    if not dist.is_nccl_available():
        return False
    backend: Any = dist.ProcessGroupNCCL
    return isinstance(options, backend.Options)

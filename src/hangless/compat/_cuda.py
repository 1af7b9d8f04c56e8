"""CUDA streams, events and graph capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _patches

_streams: dict[tuple[int, int], Any] = {}


def has_gpus() -> bool:
    """Leaves CUDA uninitialised, so the program may still fork."""
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def current_device() -> int:
    return torch.cuda.current_device()


def current_stream(device: int) -> tuple[int, Any]:
    """Its address, and the stream. To make that object takes torch microseconds, so it is kept."""
    key = device, torch._C._cuda_getCurrentRawStream(device)
    stream = _streams.get(key)
    if stream is None:
        stream = _streams[key] = torch.cuda.current_stream(device)
    return key[1], stream


def new_event() -> Any:
    return torch.cuda.Event()


def is_capturing() -> bool:
    """Whether this thread's current stream is being recorded into a graph."""
    return torch.cuda.is_current_stream_capturing()


def as_on_this_thread(run: Callable[[], Any], stream: Any) -> Callable[[], Any]:
    """For another thread to run, with the device, stream and autograd modes that torch keeps per thread."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run_there() -> Any:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream), torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            return run()

    return run_there


def token(device: int) -> torch.Tensor:
    return torch.zeros(1, device=torch.device("cuda", device))


class Captures:
    """While any thread records a graph, to query an event from another would ruin the recording."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.under_way = self.ever = 0

    def wrap_begin(self, capture_begin: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(capture_begin)
        def counted(*args: Any, **named: Any) -> Any:
            with self.lock:  # Waits for a query that has begun.
                self.under_way += 1
                self.ever += 1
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
            # The capture may have begun before the patch was made, or not at all.
            self.under_way = max(0, self.under_way - 1)


@functools.cache
def captures() -> Captures:
    known = Captures()
    _patches.CAPTURE_BEGIN.install(known.wrap_begin(_patches.CAPTURE_BEGIN.current()))
    _patches.CAPTURE_END.install(known.wrap_end(_patches.CAPTURE_END.current()))
    return known


def is_nccl_options(options: object) -> bool:
    backend: Any = dist.is_nccl_available() and dist.ProcessGroupNCCL
    return bool(backend) and isinstance(options, backend.Options)

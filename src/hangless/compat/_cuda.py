"""CUDA streams, events and graph capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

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

    def counting(self, method: Callable[..., Any], begins: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(*args: Any, **named: Any) -> Any:
            with self.lock:  # Waits for a query that has begun.
                self.under_way += begins
                self.ever += begins
            is_over = True
            try:
                result = method(*args, **named)
                is_over = not begins
                return result
            finally:
                with self.lock:
                    self.under_way = max(0, self.under_way - is_over)

        return counted


@functools.cache
def captures() -> Captures:
    known, graph = Captures(), torch.cuda.CUDAGraph
    graph.capture_begin = known.counting(graph.capture_begin, True)  # type: ignore[method-assign]
    graph.capture_end = known.counting(graph.capture_end, False)  # type: ignore[method-assign]
    return known


def is_nccl_options(options: object) -> bool:
    backend: Any = dist.is_nccl_available() and dist.ProcessGroupNCCL
    return bool(backend) and isinstance(options, backend.Options)

"""CUDA devices, streams and events."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hangless.compat import _devices
from hangless.compat._runtime import dispatch_modes, is_profiling


def has_gpus() -> bool:
    """Whether NCCL has a GPU to run on. It leaves CUDA uninitialised, so that the program may still fork."""
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def current_device() -> int:
    return torch.cuda.current_device()


def device_in_use() -> int | None:
    """The current device, if the program has used it. Asking starts neither CUDA nor a context."""
    if not _devices.has_started():
        return None
    device = current_device()
    return device if _devices.has_context(device) else None


def current_stream(device: int) -> Any:
    return torch.cuda.current_stream(device)


def new_event() -> Any:
    return torch.cuda.Event()


# These two are bound directly, with no Python frame, because every call asks them. A build of torch without
# CUDA lacks them, or has placeholders.
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
"""Whether this thread's current stream is being recorded into a graph, by whichever library."""
current_stream_address: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)


def is_thread_observed() -> bool:
    """Whether the profiler or a dispatch mode looks at this thread's calls. Neither sees another's."""
    return is_profiling() or dispatch_modes() > 0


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


def is_nccl_options(options: object) -> bool:
    """Whether these are the options of torch's NCCL backend, which not every build of torch has."""
    if not dist.is_nccl_available():
        return False
    backend: Any = dist.ProcessGroupNCCL
    return isinstance(options, backend.Options)

"""Copying many tensors at once, and pinning memory that torch did not allocate."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], *, non_blocking: bool) -> None:
    """Copies each source to its target in one call, which saves a few microseconds for each tensor."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources), non_blocking)


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Lets the GPUs write to this memory by themselves. Returns False if CUDA refuses.

    `device` is one that the program uses. On any other, the call would create a context.
    """
    portable = 1  # For every device, and not only this one.
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, portable)
        return _has_succeeded(status, device)


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    """Undoes `pin`. It may wait for all that is queued on the GPU."""
    with torch.cuda.device(device):
        _has_succeeded(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()), device)


def _has_succeeded(status: Any, device: torch.device) -> bool:
    if int(status) == 0:
        return True
    # CUDA keeps the error for the thread's next kernel launch to report. That must not be the program's.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    return False

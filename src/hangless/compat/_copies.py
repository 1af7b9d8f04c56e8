"""Copying many tensors at once, and pinning memory that torch did not allocate."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], *, non_blocking: bool) -> None:
    """Copies each source to its target in one call, which saves a few microseconds for each tensor."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources), non_blocking)


def pin(memory: torch.Tensor) -> bool:
    """Lets the GPUs write to this memory by themselves. Returns False if CUDA refuses."""
    portable = 1  # For every device, and not only the current one.
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, portable)) == 0:
        return True
    # CUDA keeps the error for the thread's next kernel launch to report. That must not be the program's.
    try:
        torch.zeros(1, device="cuda").add_(1)
    except RuntimeError:
        return False
    return False


def unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def writes_to(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place. A change through `.data` does not count."""
    return 0 if tensor.is_inference() else int(tensor._version)

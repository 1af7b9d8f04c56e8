"""What the text of a CUDA error says about the GPU of the process that got it.

The texts are those of `cudaGetErrorString`, of torch's allocator, and of NCCL's warnings, which torch appends
to NCCL's errors.
"""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple

from hangless.record._snapshot import Failure


class Trouble(Enum):
    """What may be wrong with a GPU. The value is the next step."""

    MEMORY = "Drain the host, and have its GPU reset or replaced. Then run the job again."
    OUT_OF_MEMORY = (
        "Use a smaller batch or model, or shard it. "
        "Check with nvidia-smi that nothing else holds that GPU's memory."
    )
    KERNEL = (
        "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel; an index out of range is the usual cause. "
        "If it is always the same GPU, test that GPU."
    )
    UNSPECIFIC = (
        "Look for Xid lines in `dmesg -T` on that host. If there are none, run with CUDA_LAUNCH_BLOCKING=1."
    )
    LINK = "Look for Xid lines in `dmesg -T` on that host, and on the hosts that it is linked to."


BY_CERTAINTY = tuple(Trouble)
"""The later a trouble comes here, the more likely it is that another rank's fault has caused it."""

# After these, every call of CUDA in the process fails. The first that occurs in a text counts.
_STICKY = {
    "uncorrectable ECC error encountered": Trouble.MEMORY,
    "device-side assert triggered": Trouble.KERNEL,
    "an illegal memory access was encountered": Trouble.KERNEL,
    "an illegal instruction was encountered": Trouble.KERNEL,
    "misaligned address": Trouble.KERNEL,
    "hardware stack error": Trouble.KERNEL,
    "invalid program counter": Trouble.KERNEL,
    "operation not supported on global/shared address space": Trouble.KERNEL,
    "tensor memory not completely freed": Trouble.KERNEL,
    "the launch timed out and was terminated": Trouble.UNSPECIFIC,
    "unspecified launch failure": Trouble.UNSPECIFIC,
    "an async error has occured in external entity outside of CUDA": Trouble.UNSPECIFIC,  # CUDA's spelling.
    "uncorrectable NVLink error detected during the execution": Trouble.LINK,
    "Invalid access of peer GPU memory over nvlink or a hardware error": Trouble.LINK,
}
_TORCHS_TYPES = ("AcceleratorError", "OutOfMemoryError", "DistBackendError", "RuntimeError")
_BEGINS_AS_A_LIBRARYS = re.compile(r"cuda|cublas|cudnn|nccl|triton", re.IGNORECASE)
_FROM_CUDA = re.compile(r"cuda", re.IGNORECASE)
_NO_FAULT = re.compile(
    r"when stream is capturing|during capture|capturing (?:blocking )?stream|capture sequence"
    r"|capture was not ended|uncaptured work|driver shutting down"
    r"|remote process exited|ncclRemoteError|Connection (?:closed|reset|refused)|communicator was aborted"
)
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA (?:driver )?error: out of memory|Cuda failure (?:\d+ )?'out of memory'"
    r"|Failed to CUDA [cm]alloc|CUBLAS_STATUS_ALLOC_FAILED"
)
_OTHER = (
    re.compile(r"Cuda failure (?:\d+ )?'([^'\n]{1,120})'"),
    re.compile(r"(Failed to CUDA host alloc \d+ bytes)"),
    re.compile(r"(unhandled cuda error)"),
    re.compile(r"CUDA (?:driver )?error: (unknown error)"),
)


class GpuError(NamedTuple):
    """An error that lies with the GPU of the process that got it."""

    trouble: Trouble
    reason: str
    """CUDA's words for it. They are equal on ranks that have the same error."""
    is_sticky: bool = False
    """CUDA is of no more use to the process."""


def gpu_error(text: str) -> GpuError | None:
    """None for any other text, and for an error of graph capture, of a shutdown, or about a lost peer."""
    if not _FROM_CUDA.search(text):
        return None
    for reason, trouble in _STICKY.items():
        if reason in text:
            return GpuError(trouble, reason, is_sticky=True)
    if _NO_FAULT.search(text):
        return None
    if _OUT_OF_MEMORY.search(text):
        return GpuError(Trouble.OUT_OF_MEMORY, "out of memory")
    found = next(filter(None, (pattern.search(text) for pattern in _OTHER)), None)
    return GpuError(Trouble.UNSPECIFIC, found[1]) if found else None


def gpu_error_in(failure: Failure) -> GpuError | None:
    """The error that this exception is. One that a program has made may only quote another process."""
    if failure.type not in _TORCHS_TYPES or failure.verdict:
        return None
    is_quoted = failure.type == "RuntimeError" and not _BEGINS_AS_A_LIBRARYS.match(failure.text)
    return None if is_quoted else gpu_error(failure.text)

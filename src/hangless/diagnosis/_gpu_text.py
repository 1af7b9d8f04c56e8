"""The words for a GPU, and for its errors."""

from __future__ import annotations

from collections.abc import Sequence

from hangless.diagnosis import _text as text
from hangless.diagnosis._gpu_errors import GpuError, Trouble
from hangless.record._snapshot import Gpu, RankSnapshot

_MAX_GPUS_SHOWN = 8


def what_happened(error: GpuError, *, to_several: bool) -> str:
    """As in "rank 2 {had a CUDA error: misaligned address}"."""
    if error.trouble is Trouble.OUT_OF_MEMORY:
        return f"ran out of memory on {'their GPUs' if to_several else 'its GPU'}"
    return f"had a CUDA error: {text.clean(error.reason, 120)}"


def its_gpus(rank: RankSnapshot) -> list[str]:
    """The lines that name the rank's GPUs. There are none if it is not known to use any."""
    names = _names(rank)
    if len(names) < 2:
        return [f"Its GPU: {name}." for name in names]
    return ["Its GPUs:", *(f"  {name}" for name in names[:_MAX_GPUS_SHOWN])]


def gpu_table(ranks: Sequence[RankSnapshot]) -> list[str]:
    """Each rank's host and GPUs."""
    return text.table(
        (rank.rank, (f"on {text.clean(rank.host, 64) or 'this host'}", ", ".join(_names(rank))))
        for rank in ranks
    )


def _names(rank: RankSnapshot) -> list[str]:
    """The GPU on which a call met a fault, or else all on which the process has a context."""
    device = rank.gpu_faults[-1].device if rank.gpu_faults else None
    if device is None:
        return [_name(gpu) for gpu in rank.gpus]
    return [_name(next((gpu for gpu in rank.gpus if gpu.index == device), Gpu(device)))]


def _name(gpu: Gpu) -> str:
    """As in "cuda:0 (NVIDIA H100, PCI 0000:3b:00.0, UUID 6c1f0a52-...)"."""
    facts = (gpu.name, gpu.pci_address and f"PCI {gpu.pci_address}", gpu.uuid and f"UUID {gpu.uuid}")
    known = ", ".join(text.clean(fact, 60) for fact in facts if fact)
    return f"cuda:{gpu.index} ({known})" if known else f"cuda:{gpu.index}"

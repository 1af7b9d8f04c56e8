"""Makes the event for a verdict or a warning, with what the snapshot shows of its culprits."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from hangless.diagnosis._area import area_of, last_error
from hangless.record._events import Device, Event, EventKind, new_event
from hangless.record._snapshot import GpuFault, JobSnapshot, RankSnapshot
from hangless.record._verdict import Verdict

# A verdict may name thousands of ranks, and then says nothing about any one GPU.
_MAX_DEVICES = 64


def event_of(kind: EventKind, verdict: Verdict, job: JobSnapshot) -> Event:
    """The event for this verdict. If the snapshot lacks a culprit, no rank's evidence sets `points_to`."""
    named = set(verdict.culprits)
    culprits = sorted((rank for rank in job.ranks if rank.rank in named), key=lambda rank: rank.rank)
    return new_event(
        kind,
        verdict.message,
        cause=verdict.cause,
        culprits=verdict.culprits,
        hosts=tuple(dict.fromkeys(rank.host for rank in culprits if rank.host)),
        devices=tuple(islice((device for rank in culprits for device in _devices(rank)), _MAX_DEVICES)),
        points_to=area_of(verdict.cause, culprits if len(culprits) == len(named) else (), job),
    )


def _devices(rank: RankSnapshot) -> Iterator[Device]:
    """The GPU that has had the rank's error, if that is known, or else all that the rank uses."""
    error = last_error(rank)
    at_fault = [gpu for gpu in rank.gpus if isinstance(error, GpuFault) and gpu.index == error.device]
    for gpu in at_fault or rank.gpus:
        yield Device(rank.rank, rank.host, gpu.index, gpu.name, gpu.pci_address, gpu.uuid)

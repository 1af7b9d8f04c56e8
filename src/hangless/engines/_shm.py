"""Opens the native communicator over memory that a host's ranks share."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hangless import _native
from hangless.engines._interface import CommContext
from hangless.record import _layout as layout

if TYPE_CHECKING:
    from hangless._native import Geometry

_KIB = 1024
_VERDICT_BYTES = 64 * _KIB
MAX_VERDICT_BYTES = _VERDICT_BYTES - _KIB
_SCRATCH_RECORDS = 256


def _geometry(size: int) -> Geometry:
    """At most 3.1 MiB a rank. Two ranks gain from buffers that stay in cache, more from fewer steps."""
    buffer = (64 if size <= 2 else 512 if size <= 8 else 1024) * _KIB
    ring = min(512 * _KIB, (3072 * _KIB - 2 * buffer) // size // 256 * 256)
    return size, buffer, ring, _VERDICT_BYTES


def _one_phase_bytes(size: int) -> int:
    """Up to here an all-reduce takes one step, in which every rank reads everything."""
    return 2**62 if size <= 2 else 128 * _KIB // size


def open_shared(memory_fd: int, context: CommContext, geometry: Geometry | None = None) -> _native.Comm:
    rank, size, ledger, _, group, alarm_fd, completion_fd, sites_must_agree = context
    geometry = geometry or _geometry(size)
    # Reserved by whichever rank is first, so that using the memory can never raise SIGBUS.
    os.posix_fallocate(memory_fd, 0, _native.segment_bytes(geometry))
    return _native.Comm(
        memory_fd,
        rank,
        geometry,
        _one_phase_bytes(size),
        ledger,
        group,
        alarm_fd,
        completion_fd,
        sites_must_agree,
        size > len(os.sched_getaffinity(0)),
    )


def open_unrecorded(memory_fd: int, context: CommContext) -> _native.Comm:
    """For the steps of a call that has a record of its own. Theirs go to a ring that nobody reads."""
    geometry = context.size, 1024 * _KIB, 0, 0  # It carries no message and no verdict.
    fd = _native.memfd("hangless-steps")
    try:
        os.posix_fallocate(fd, 0, layout.HEADER_BYTES + _SCRATCH_RECORDS * layout.RECORD_BYTES)
        return open_shared(memory_fd, context._replace(ledger=_native.Ledger(fd, _SCRATCH_RECORDS)), geometry)
    finally:
        os.close(fd)

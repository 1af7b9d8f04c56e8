"""Opens the native communicator over memory that a host's ranks share, and chooses its buffer sizes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hangless import _native
from hangless.engines._interface import CommContext
from hangless.record import _layout as layout
from hangless.system._limits import naming_limits

if TYPE_CHECKING:
    from hangless._native import Geometry

_KIB = 1024
# Each rank's room for an encoded verdict.
_VERDICT_BYTES = 64 * _KIB
# The longest message that a verdict may have. The rest of the room is for its other fields.
MAX_VERDICT_BYTES = _VERDICT_BYTES - _KIB
# What a rank's two step buffers and its rings to all ranks may take together.
_MAX_DATA_BYTES = 3072 * _KIB
# Four packets of 128 KiB, with their headers.
_MAX_RING_BYTES = 513 * _KIB
# A packet takes up to a quarter of a ring, and must be a whole number of 64-byte cache lines.
_RING_ALIGNMENT = 256
# The capacity of the ledger that `open_unrecorded` writes to.
_SCRATCH_RECORDS = 256


def _geometry(size: int) -> Geometry:
    """The sizes of the shared memory's parts for a group of `size` ranks: at most 3.1 MiB for each rank."""
    # Two ranks are fastest with buffers that stay in the cache. More ranks gain more from fewer steps.
    if size == 1:
        buffer_bytes = 64 * _KIB
    elif size == 2:
        buffer_bytes = 256 * _KIB
    elif size <= 8:
        buffer_bytes = 512 * _KIB
    else:
        buffer_bytes = 1024 * _KIB
    room_per_ring = (_MAX_DATA_BYTES - 2 * buffer_bytes) // size
    ring_bytes = min(_MAX_RING_BYTES, room_per_ring // _RING_ALIGNMENT * _RING_ALIGNMENT)
    return size, buffer_bytes, ring_bytes, _VERDICT_BYTES


def _one_phase_bytes(size: int) -> int:
    """The largest all-reduce in which every rank reads all of the others' inputs.

    A larger one takes two phases, which read less but take one more step. Two ranks would read no less.
    """
    return 2**62 if size <= 2 else 128 * _KIB // size


def open_shared(memory_fd: int, context: CommContext, geometry: Geometry | None = None) -> _native.Comm:
    """Opens this rank's communicator over `memory_fd`, which all ranks of the group have."""
    geometry = geometry or _geometry(context.size)
    size = _native.segment_bytes(geometry)
    has_more_ranks_than_cores = context.size > len(os.sched_getaffinity(0))
    with naming_limits("a group's shared memory", size):
        # Whichever rank is first reserves the pages, so that using them can never raise SIGBUS.
        os.posix_fallocate(memory_fd, 0, size)
        return _native.Comm(
            memory_fd,
            context.rank,
            geometry,
            _one_phase_bytes(context.size),
            context.ledger,
            context.group,
            context.alarm_fd,
            context.completion_fd,
            context.sites_must_agree,
            has_more_ranks_than_cores,
        )


def open_unrecorded(memory_fd: int, context: CommContext) -> _native.Comm:
    """Opens a communicator whose calls do not appear in the rank's ledger.

    It joins one host's ranks during a collective between hosts, which has a record of its own. The native
    code always needs a ledger, so it gets one that nobody reads.
    """
    geometry = context.size, 1024 * _KIB, 0, 0  # It needs no rings for sends, and no room for a verdict.
    size = layout.HEADER_BYTES + _SCRATCH_RECORDS * layout.RECORD_BYTES
    fd = _native.memfd("hangless-steps")
    try:
        with naming_limits("a group's record of its steps", size):
            os.posix_fallocate(fd, 0, size)
            scratch_ledger = _native.Ledger(fd, _SCRATCH_RECORDS)
        return open_shared(memory_fd, context._replace(ledger=scratch_ledger), geometry)
    finally:
        os.close(fd)

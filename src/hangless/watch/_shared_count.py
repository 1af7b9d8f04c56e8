"""Gives each backend of a group its own count of collectives, where torch's hook keeps one for both.

Calls on the CPU and on the GPU may interleave differently on each rank, as when a checkpoint is saved on a
thread. The shared numbers would then pair up calls that have nothing to do with each other.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence

from hangless.compat._recorder import UnwatchableError
from hangless.importers.flight_recorder._entries import parse_name
from hangless.importers.flight_recorder._format import Entry
from hangless.record._snapshot import POINT_TO_POINT


def count_apart(on_cpu: Sequence[Entry], on_gpu: Sequence[Entry], *, lacks_some_on_cpu: bool) -> None:
    """Renumbers one group's entries in place. Those on the CPU must have been read second."""
    if lacks_some_on_cpu:
        raise UnwatchableError(
            "a group with both Gloo and NCCL has made more calls on Gloo than the Flight Recorder keeps. "
            "Give each backend a group of its own"
        )
    collectives = [each for each in on_cpu if parse_name(each.profiling_name).kind not in POINT_TO_POINT]
    taken = sorted(each.collective_seq_id for each in collectives)
    for entry in on_gpu:
        entry.collective_seq_id -= bisect(taken, entry.collective_seq_id)
    for entry in collectives:
        entry.collective_seq_id = bisect(taken, entry.collective_seq_id)

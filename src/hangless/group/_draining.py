"""Gives the pending calls of a group that is being destroyed their time to finish."""

from __future__ import annotations

import math
import time

from hangless.engines._interface import Comm, Op
from hangless.rank._supervised import SupervisedGroup
from hangless.record import _layout as layout
from hangless.record._snapshot import POINT_TO_POINT

# Between two checks of whether the peer of a send or receive has left.
_CHECK_INTERVAL = 0.02
# A drain that begins within this long of one that ran out of time belongs to the same teardown.
_MAX_GAP_IN_TEARDOWN = 0.1


class Drainer:
    """Drains a rank's groups. Those that are destroyed together share one timeout."""

    def __init__(self) -> None:
        self._timed_out_at = -math.inf

    def drain(self, group: SupervisedGroup, comm: Comm, timeout: float) -> None:
        """Waits for the group's pending calls, unless it has failed or is being destroyed already."""
        if group.mark_draining():
            with group.context.closing():
                self._wait_for_calls(comm, group.size, timeout)

    def _wait_for_calls(self, comm: Comm, size: int, timeout: float) -> None:
        is_time_used_up = time.monotonic() < self._timed_out_at + _MAX_GAP_IN_TEARDOWN
        deadline = time.monotonic() + (_CHECK_INTERVAL if is_time_used_up else timeout)
        for op in comm.pending():
            while (left := deadline - time.monotonic()) > 0:
                # Before the wait, so that what the peer sent before it left is still received.
                has_lost_peer = _has_lost_peer(op, comm.departed, size)
                # Not counted as a wait: a receive that was posted and never needed is nobody's fault.
                state = op.wait(int(min(left, _CHECK_INTERVAL) * 1e9), False)
                if state != layout.PENDING or has_lost_peer:
                    break
        if time.monotonic() >= deadline:
            self._timed_out_at = time.monotonic()


def _has_lost_peer(op: Op, departed: int, size: int) -> bool:
    """Whether a send or receive has nobody left to match it. `departed` has a bit for each rank."""
    if layout.KINDS[op.kind] not in POINT_TO_POINT:
        return False
    if op.peer == layout.NO_PEER:
        return departed.bit_count() >= size - 1
    return bool(departed >> op.peer & 1)

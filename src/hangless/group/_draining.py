"""Gives the pending calls of a group that is being destroyed their time to finish."""

from __future__ import annotations

import math
import time

from hangless.engines._interface import Comm, Op
from hangless.record import _layout as layout
from hangless.record._snapshot import POINT_TO_POINT

_NAP = 0.02
_TOGETHER = 0.1


class Drainer:
    """One for a rank, since groups that are destroyed together share a deadline."""

    def __init__(self) -> None:
        self._gave_up_at = -math.inf

    def drain(self, comm: Comm, size: int, patience: float) -> None:
        is_next = time.monotonic() < self._gave_up_at + _TOGETHER
        deadline = time.monotonic() + (_NAP if is_next else patience)
        for op in comm.pending():
            # Not counted as a wait: a receive that was posted and never needed is nobody's fault.
            while (left := deadline - time.monotonic()) > 0:
                stranded = _is_stranded(op, comm.departed, size)
                if op.wait(int(min(left, _NAP) * 1e9), False) != layout.PENDING or stranded:
                    break
        if time.monotonic() >= deadline:
            self._gave_up_at = time.monotonic()


def _is_stranded(op: Op, departed: int, size: int) -> bool:
    if layout.KINDS[op.kind] not in POINT_TO_POINT:
        return False
    return departed.bit_count() >= size - 1 if op.peer == layout.NO_PEER else bool(departed >> op.peer & 1)

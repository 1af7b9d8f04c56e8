"""When a caller begins its next round. The more a round costs, the longer the rest after it."""

from __future__ import annotations

import math

from hangless.monitor.cluster._stack_prefetch import WIDE
from hangless.monitor.net._messages import Urgency
from hangless.monitor.net._timing import Timing

# After urgent news, rounds go on for a while: some findings hold only a moment later.
_QUICK_REST, _QUICK_FOR = 0.015, 0.12
_SLOW_REST = 0.25
_STACKS_TAKE = 0.3


class Schedule:
    def __init__(self, pace: Timing, world_size: int) -> None:
        self._pace = pace
        # In a wide job, hosts list the threads of a stalled rank unasked, and get the time to.
        self._delay = _STACKS_TAKE if world_size >= WIDE else 0.0
        self._urgency = Urgency.NONE
        self._quick_until = self._ended_at = self._wanted_at = -math.inf
        self._rests = {Urgency.SOME: 0.0, Urgency.HIGH: 0.0}

    def want(self, urgency: Urgency) -> None:
        if self._urgency is Urgency.NONE:
            self._wanted_at = self._pace.now()
        self._urgency = max(self._urgency, urgency)
        if urgency is Urgency.HIGH:
            self._quick_until = self._pace.now() + _QUICK_FOR

    def due_in(self) -> float:
        if self._urgency is Urgency.NONE:
            return math.inf
        earliest = self._wanted_at + self._delay if self._urgency is Urgency.SOME else -math.inf
        return max(0.0, max(earliest, self._ended_at + self._rests[self._urgency]) - self._pace.now())

    def begin(self) -> None:
        self._urgency = Urgency.HIGH if self._pace.now() < self._quick_until - _QUICK_REST else Urgency.NONE

    def end(self, cost: float, *, wants_more: bool = False, awaits_stacks: bool = False) -> None:
        """`cost` is the processor time that the round took."""
        self._ended_at = self._pace.now()
        if self._urgency is Urgency.HIGH and self._ended_at > self._quick_until + _QUICK_FOR:
            self._urgency = Urgency.SOME
        quick = max(_QUICK_REST, min(cost, _STACKS_TAKE) if awaits_stacks else cost / 2)
        self._rests = {Urgency.SOME: max(_SLOW_REST, 4 * cost), Urgency.HIGH: 0.0 if wants_more else quick}
        if wants_more or awaits_stacks:
            self._urgency = Urgency.HIGH

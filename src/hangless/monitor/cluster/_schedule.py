"""Decides when the next round begins. The more a round costs, the longer the pause after it."""

from __future__ import annotations

import math

from hangless.monitor.cluster._stack_prefetch import MIN_WIDE_JOB_RANKS
from hangless.monitor.net._messages import Urgency
from hangless.monitor.net._timing import Timing

# The shortest pause between two rounds, after urgent news and otherwise.
_MIN_URGENT_INTERVAL = 0.015
_MIN_ROUTINE_INTERVAL = 0.25
# Rounds go on for this long after urgent news, because some findings hold only a moment later.
_URGENT_DURATION = 0.12
# About how long hosts need to get stacks from their watchdogs.
_STACKS_DELAY = 0.3


class Schedule:
    """The demand for a round, and the pause that must come before it."""

    def __init__(self, timing: Timing, world_size: int) -> None:
        self._timing = timing
        # In a wide job, hosts fetch a stalled rank's stacks unasked. A routine round gives them time to.
        self._routine_delay = _STACKS_DELAY if world_size >= MIN_WIDE_JOB_RANKS else 0.0
        self._urgency = Urgency.NONE
        self._requested_at = -math.inf
        self._urgent_until = -math.inf
        self._ended_at = -math.inf
        self._pauses = {Urgency.SOME: 0.0, Urgency.HIGH: 0.0}

    def request_round(self, urgency: Urgency) -> None:
        if self._urgency is Urgency.NONE:
            self._requested_at = self._timing.now()
        self._urgency = max(self._urgency, urgency)
        if urgency is Urgency.HIGH:
            self._urgent_until = self._timing.now() + _URGENT_DURATION

    def due_in(self) -> float:
        """The seconds until the next round should begin. Infinite if none has been requested."""
        if self._urgency is Urgency.NONE:
            return math.inf
        due_at = self._ended_at + self._pauses[self._urgency]
        if self._urgency is Urgency.SOME:
            due_at = max(due_at, self._requested_at + self._routine_delay)
        return max(0.0, due_at - self._timing.now())

    def on_round_begin(self) -> None:
        """Clears the request, unless urgent news is so recent that another round should follow."""
        has_time_for_another = self._timing.now() < self._urgent_until - _MIN_URGENT_INTERVAL
        self._urgency = Urgency.HIGH if has_time_for_another else Urgency.NONE

    def on_round_end(self, cost: float, *, needs_details: bool = False, awaits_stacks: bool = False) -> None:
        """Sets the pauses before the next round. `cost` is the processor time that this one took."""
        self._ended_at = self._timing.now()
        if self._urgency is Urgency.HIGH and self._ended_at > self._urgent_until + _URGENT_DURATION:
            self._urgency = Urgency.SOME  # The round was so slow that its news is no longer recent.
        # Routine rounds thus take at most a fifth of the time.
        self._pauses[Urgency.SOME] = max(_MIN_ROUTINE_INTERVAL, 4 * cost)
        if needs_details:
            self._pauses[Urgency.HIGH] = 0.0
        elif awaits_stacks:
            self._pauses[Urgency.HIGH] = max(_MIN_URGENT_INTERVAL, min(cost, _STACKS_DELAY))
        else:
            self._pauses[Urgency.HIGH] = max(_MIN_URGENT_INTERVAL, cost / 2)
        if needs_details or awaits_stacks:
            self._urgency = Urgency.HIGH

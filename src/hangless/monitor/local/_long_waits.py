"""Keeps recent stacks of the ranks that others wait for, in case the job is ended before any timeout.

Torchrun and Slurm signal the ranks at once, and SIGTERM leaves no time to ask for a stack. A rank that is
asked also samples the calls of its watched groups.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.record._snapshot import JobSnapshot, State

# Sampling begins after this wait, so that the stacks are there when the job counts as hung.
_MIN_WAIT = MIN_WAIT_AT_END - 0.5
# Stacks are renewed once they are this share of the wait old, and not more often than the interval.
_MAX_AGE_SHARE = 0.1
_MIN_INTERVAL = 2.0
# No sample is taken this close to a timeout, before or after. It could replace the verdict's fuller stacks.
_TIMEOUT_MARGIN = 5.0
# But torch may end a watched job at the timeout, before anyone is asked. So one is taken this long before.
_WATCHED_LEAD_TIME = 2.0


class LongWaitSampler:
    """Asks watchdogs only, which pauses and signals no rank. The job may well be healthy."""

    def __init__(self, ask_watchdogs: Callable[[Iterable[int]], None]) -> None:
        self._ask_watchdogs = ask_watchdogs
        self._asked_at = -math.inf

    def sample_if_due(self, job: JobSnapshot) -> None:
        pending = (call for rank in job.ranks for call in rank.operations if call.state is State.PENDING)
        calls = [call for call in pending if call.awaited and call.waited >= _MIN_WAIT]
        waited = max((call.waited for call in calls), default=0.0)
        is_due = job.now - self._asked_at >= max(_MIN_INTERVAL, _MAX_AGE_SHARE * waited)
        is_near_timeout = any(abs(call.timeout - call.waited) < _TIMEOUT_MARGIN for call in calls)
        is_last_chance = job.now - self._asked_at >= _WATCHED_LEAD_TIME and any(
            _WATCHED_LEAD_TIME / 2 < call.timeout - call.waited < _WATCHED_LEAD_TIME for call in calls
        )
        is_watched = any(rank.sampled_at for rank in job.ranks)
        if not (calls and is_due and not is_near_timeout) and not (is_watched and is_last_chance):
            return
        self._asked_at = job.now
        able = (rank for rank in job.ranks if not (rank.left or rank.death or rank.stopped or rank.gil_held))
        self._ask_watchdogs(rank.rank for rank in able)

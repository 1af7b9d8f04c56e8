"""Keeps recent stacks of the ranks that others wait for, in case the job is ended before any timeout.

Torchrun and Slurm signal the ranks at once, and SIGTERM leaves no time to ask for a stack.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from hangless.diagnosis.rules._stalls import MIN_WAIT_AT_END
from hangless.monitor.local._stack_collector import timeout_is_near
from hangless.record._snapshot import JobSnapshot, State

# Sampling begins after this wait, so that the stacks are there when the job counts as hung.
_MIN_WAIT = MIN_WAIT_AT_END - 0.5
# Stacks are renewed once they are this share of the wait old, and not more often than the interval.
_MAX_AGE_SHARE = 0.1
_MIN_INTERVAL = 2.0


class LongWaitSampler:
    """Asks watchdogs only, which pauses and signals no rank. The job may well be healthy."""

    def __init__(self, ask_watchdogs: Callable[[Iterable[int]], None]) -> None:
        self._ask_watchdogs = ask_watchdogs
        self._asked_at = -math.inf

    def sample_if_due(self, job: JobSnapshot) -> None:
        calls = (call for rank in job.ranks for call in rank.operations if call.state is State.PENDING)
        waited = max((call.waited for call in calls if call.awaited), default=0.0)
        is_due = job.now - self._asked_at >= max(_MIN_INTERVAL, _MAX_AGE_SHARE * waited)
        # Near a timeout, an answer could replace the fuller stacks that are collected for the verdict.
        if waited < _MIN_WAIT or not is_due or timeout_is_near(job):
            return
        self._asked_at = job.now
        able = (rank for rank in job.ranks if not (rank.left or rank.death or rank.stopped or rank.gil_held))
        self._ask_watchdogs(rank.rank for rank in able)

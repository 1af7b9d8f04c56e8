"""Which stacks a host takes before the hub asks. In a wide job, a round just to fetch them takes a second."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hangless.record._snapshot import JobSnapshot, RankSnapshot, State

WIDE = 1024
"""Ranks from which a job is wide."""

_BLOCKED_FOR = 0.4
_NOTICE = 30.0  # Several of the hub's slowest rounds.
_LEAD = 1.0


def next_timeout(job: JobSnapshot) -> float | None:
    """Seconds until a call that waits now runs out of time, if that is soon."""
    calls = (call for rank in job.ranks for call in rank.operations if call.waited)
    pending = (call for call in calls if call.state is State.PENDING and call.waited < call.timeout)
    seconds = min((call.timeout - call.waited for call in pending), default=math.inf)
    return seconds if seconds < _NOTICE else None


def _is_blocked(rank: RankSnapshot) -> bool:
    calls = (call for call in rank.operations if call.waiters or (call.on_stream and call.timed_waiters))
    return any(call.waited >= _BLOCKED_FOR for call in calls)


class StackPrefetch:
    def __init__(self) -> None:
        self.due_at = math.inf
        # Both map a rank to its `changed_at`.
        self._listed: dict[int, float] = {}
        self._elsewhere: dict[int, float] = {}

    def newly_blocked(self, ranks: Iterable[RankSnapshot]) -> list[int]:
        """Each once a stall. The proof of a deadlock needs to know their threads."""
        blocked = {rank.rank: rank.changed_at for rank in ranks if _is_blocked(rank)}
        before, self._listed = self._listed, blocked
        return [rank for rank, changed_at in blocked.items() if before.get(rank) != changed_at]

    def expect_timeout(self, at: float, ranks: Iterable[RankSnapshot]) -> None:
        self.due_at = at - _LEAD
        self._elsewhere = {rank.rank: rank.changed_at for rank in ranks if not _is_blocked(rank)}

    def suspects(self, ranks: Sequence[RankSnapshot]) -> list[int]:
        """At `due_at`: those that wait for nobody, and have made no call since the notice."""
        self.due_at = math.inf
        return [rank.rank for rank in ranks if self._elsewhere.get(rank.rank) == rank.changed_at]

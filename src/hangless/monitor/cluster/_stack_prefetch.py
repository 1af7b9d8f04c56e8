"""Chooses the stacks that a host collects before the coordinator asks for them.

This is done only in a wide job, which is one with so many ranks that a further round just to fetch stacks
would delay the verdict by about a second.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hangless.record._snapshot import JobSnapshot, RankSnapshot, State

MIN_WIDE_JOB_RANKS = 1024

# A rank counts as blocked after this long, which is just before its host reports the stall.
_BLOCKED_TIMEOUT = 0.4
# Hosts are told of a timeout this long before it. That covers several of the slowest rounds.
_NOTICE_LEAD_TIME = 30.0
# They collect the suspects' stacks this long before the timeout, so that its round finds them there.
_COLLECTION_LEAD_TIME = 1.0


def seconds_to_next_timeout(job: JobSnapshot) -> float | None:
    """The time until the first waiting call times out, or None if that is not soon."""
    calls = (call for rank in job.ranks for call in rank.operations if call.waited)
    pending = (call for call in calls if call.state is State.PENDING and call.waited < call.timeout)
    seconds = min((call.timeout - call.waited for call in pending), default=math.inf)
    return seconds if seconds < _NOTICE_LEAD_TIME else None


def _is_blocked(rank: RankSnapshot) -> bool:
    calls = (call for call in rank.operations if call.waiters or (call.on_stream and call.timed_waiters))
    return any(call.waited >= _BLOCKED_TIMEOUT for call in calls)


class StackPrefetch:
    """Predicts which of one host's ranks a verdict will need the stacks of."""

    def __init__(self) -> None:
        self.due_at = math.inf
        """When `take_suspects` should be called, on this host's clock."""
        # Both map a rank to its `changed_at`, which stays the same until the rank does something.
        self._blocked: dict[int, float] = {}
        self._not_blocked_at_notice: dict[int, float] = {}

    def newly_blocked(self, ranks: Iterable[RankSnapshot]) -> list[int]:
        """The blocked ranks, each once for each stall. The proof of a deadlock needs their threads."""
        blocked = {rank.rank: rank.changed_at for rank in ranks if _is_blocked(rank)}
        before, self._blocked = self._blocked, blocked
        return [rank for rank, changed_at in blocked.items() if before.get(rank) != changed_at]

    def expect_timeout(self, at: float, ranks: Iterable[RankSnapshot]) -> None:
        """Takes the coordinator's notice that a call somewhere will time out at this time."""
        self.due_at = at - _COLLECTION_LEAD_TIME
        self._not_blocked_at_notice = {rank.rank: rank.changed_at for rank in ranks if not _is_blocked(rank)}

    def take_suspects(self, ranks: Sequence[RankSnapshot]) -> list[int]:
        """The ranks that the timeout may blame: they wait for nobody, and made no call since the notice."""
        self.due_at = math.inf
        return [rank.rank for rank in ranks if self._not_blocked_at_notice.get(rank.rank) == rank.changed_at]

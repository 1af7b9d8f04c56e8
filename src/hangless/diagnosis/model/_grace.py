"""How much extra time `hangless.grace` sections give to the calls that wait for them."""

from __future__ import annotations

from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.record._graces import time_in_graces


class GraceAllowance:
    """Computes the seconds that are added to a wait's timeout, and to its other limits."""

    def __init__(self, job: JobIndex) -> None:
        self._job = job
        self._ended = [
            (rank.rank, grace)
            for rank in job.ranks.values()
            for grace in rank.graces
            if grace.ended_at is not None
        ]
        self._longest: dict[float, list[tuple[float, int]]] = {}
        """The results of `_two_longest`."""

    def of(self, rank: int | None, wait: Wait) -> float:
        """The extra seconds that this wait gets if that rank holds it up. With None, no rank is known to.

        They are the rank's open grace in full, the time that it spent in graces during the wait, and the
        longest grace of any other rank during the wait.
        """
        if wait.call.overdue and self._job.groups[wait.call.group].watched:
            return 0.0  # The timeout is torch's, which knows no graces.
        began = self._began(wait)
        graces = self._job.rank(rank).graces if rank is not None else ()
        still_open = max((grace.seconds for grace in graces if grace.ended_at is None), default=0.0)
        # Another rank's slow section may have held up this one, which needs time to catch up.
        others = next((overlap for overlap, other in self._two_longest(began) if other != rank), 0.0)
        return still_open + time_in_graces(graces, began) + others

    def _began(self, wait: Wait) -> float:
        """When the wait began."""
        last_seen = min(self._job.now, wait.blocked_at or self._job.now)
        # Rounded down to tenths of a second, so that waits which began together share one search.
        return (last_seen - wait.waited) * 10 // 1 / 10

    def _two_longest(self, began: float) -> list[tuple[float, int]]:
        """The two ranks with the longest ended grace since that time, as pairs of seconds and rank.

        Two are enough to find the longest of any rank but one.
        """
        if began not in self._longest:
            best: dict[int, float] = {}
            for rank, grace in self._ended:
                best[rank] = max(best.get(rank, 0.0), time_in_graces((grace,), began))
            self._longest[began] = sorted(((time, rank) for rank, time in best.items()), reverse=True)[:2]
        return self._longest[began]

"""Has the ranks of watched groups sample their calls once one of them has failed or left.

They would do so by themselves only after half a second of waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hangless.record._snapshot import JobSnapshot


class SampleRequests:
    """Asks once for the first rank that leaves, and once for the first failure."""

    def __init__(self, request: Callable[[Sequence[int]], None]) -> None:
        self._request = request
        self._has_asked_after_exit = False
        self._has_asked_after_failure = False

    def update(self, job: JobSnapshot) -> None:
        if self._has_asked_after_failure:
            return
        watched = [rank for rank in job.ranks if rank.sampled_at]
        has_failure = any(
            (rank.left.failure if rank.left else rank.death) or any(call.error for call in rank.operations)
            for rank in watched
        )
        if has_failure or (not self._has_asked_after_exit and any(rank.left for rank in watched)):
            self._has_asked_after_exit = True
            self._has_asked_after_failure = has_failure
            if live := [rank.rank for rank in watched if not (rank.left or rank.death or rank.silence)]:
                self._request(live)

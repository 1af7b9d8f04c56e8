"""Has the ranks of watched groups sample their calls when a verdict is near.

By themselves they do so only after half a second of waiting, and never while their calls move.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from hangless.diagnosis.rules._mismatch import fingerprint
from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, RankSnapshot


class SampleRequests:
    """Asks once for each reason: the first exit, the first failure, and a group's first disagreement."""

    def __init__(self, request: Callable[[Sequence[int]], None]) -> None:
        self._request = request
        self._asked_for: set[Hashable] = set()

    def update(self, job: JobSnapshot) -> None:
        watched = [rank for rank in job.ranks if rank.sampled_at]
        reasons = set(_reasons(watched))
        if not reasons <= self._asked_for:
            self._asked_for |= reasons
            if live := [rank.rank for rank in watched if not (rank.left or rank.death or rank.silence)]:
                self._request(live)


def _reasons(ranks: list[RankSnapshot]) -> Iterator[Hashable]:
    first_seen: dict[tuple[str, int], Hashable] = {}
    for rank in ranks:
        if rank.left or rank.death:
            yield "exit" if rank.left and not rank.left.failure else "failure"
        for call in rank.operations:
            if call.error:
                yield "failure"
            if call.kind not in POINT_TO_POINT:
                own = fingerprint(call)
                if first_seen.setdefault((call.group, call.seq), own) != own:
                    yield "disagreement", call.group

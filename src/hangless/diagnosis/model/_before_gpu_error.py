"""What had happened in a rank's groups before its GPU reported an error, and may have caused that.

An aborted call leaves garbage, which trips asserts when it is used as an index. A call that reaches into the
memory of a process which has ended gets an error of its own.
"""

from __future__ import annotations

from hangless.diagnosis.model._job_index import JobIndex, received_at, shared_verdict
from hangless.record._snapshot import CUDA_PART, POINT_TO_POINT, Membership, RankSnapshot, State


def last_worked_at(rank: RankSnapshot, before: float) -> float:
    """When the rank made its last CUDA call that succeeded. Its GPU has got over whatever came earlier."""
    done = (call for call in rank.operations if call.on_stream and call.state is State.DONE)
    return max((call.issued_at for call in done if call.issued_at < before), default=0.0)


class GroupEvents:
    """Finds the verdicts and departures in the groups in which a rank makes CUDA calls."""

    def __init__(self, job: JobIndex) -> None:
        self._job = job
        self._first_told: dict[str, Membership | None] = {}
        """By CUDA part, the view of the member that had the group's verdict first."""

    def first_verdict(self, rank: int, since: float, until: float) -> Membership | None:
        """The first view to get a verdict in that time. It may be a peer's, which then aborted NCCL."""
        views = filter(None, map(self._first_told_in, self._cuda_parts(rank)))
        return min((view for view in views if since < view.failed_at <= until), key=received_at, default=None)

    def _first_told_in(self, key: str) -> Membership | None:
        if key not in self._first_told:
            views = (pair for part in self._job.parts(key) for pair in self._job.views[part].items())
            told = (view for member, view in views if shared_verdict(member, view))
            self._first_told[key] = min(told, key=received_at, default=None)
        return self._first_told[key]

    def missed_peers(self, rank: int, until: float) -> list[tuple[int, str]]:
        """The ranks, each with its group, that were gone by then although a pending CUDA call needed them."""
        job = self._job
        # The error itself, or the rank's leaving with it, may have ended the calls since.
        ended = (c for c in job.ranks[rank].operations if c.state is State.FAILED and c.finished_at >= until)
        # A group's collectives all need the same ranks, so its last one stands for them.
        calls = {
            (call.group, call.peer if call.kind in POINT_TO_POINT else None): call
            for call in (*ended, *job.pending[rank])
            if call.on_stream and call.group in job.groups
        }
        return [
            (other, key)
            for (key, peer), call in calls.items()
            for other, gone_at in job.gone(key).items()
            if other != rank and gone_at <= until
            if (job.completed(other, key) < call.seq if peer is None else other == peer)
        ]

    def _cuda_parts(self, rank: int) -> list[str]:
        keys = (view.key for view in self._job.ranks[rank].groups if view.key.endswith(CUDA_PART))
        return [key for key in keys if rank in self._job.views[key]]

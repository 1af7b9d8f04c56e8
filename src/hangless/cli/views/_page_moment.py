"""Rewinds a snapshot to the moment of the first verdict.

Ledgers are read after the verdict has ended all waits, but the page should show who was waiting for whom.
"""

from __future__ import annotations

from msgspec.structs import replace

from hangless.record._snapshot import POINT_TO_POINT, JobSnapshot, Membership, RankSnapshot, State


def rewind_to_failure(job: JobSnapshot) -> JobSnapshot:
    """Return the job as it was when a rank first received a verdict, or unchanged if none did."""
    moment = min(
        (view.failed_at for rank in job.ranks for view in rank.groups if view.failed_at), default=0.0
    )
    return replace(job, ranks=tuple(_rewind_rank(moment, rank) for rank in job.ranks)) if moment else job


def _rewind_rank(moment: float, rank: RankSnapshot) -> RankSnapshot:
    """Drop what the rank did after `moment`, and make the calls that were unfinished then pending again."""
    calls = []
    # By group, the number of the first collective that had not been issued, or not finished, at that moment.
    first_later: dict[str, int] = {}
    first_unfinished: dict[str, int] = {}
    for call in rank.operations:
        unfinished = call.state is not State.DONE or call.finished_at > moment
        if call.kind not in POINT_TO_POINT:
            if call.issued_at > moment:
                first_later.setdefault(call.group, call.seq)
            if unfinished:
                first_unfinished.setdefault(call.group, call.seq)
        if call.issued_at <= moment:
            calls.append(replace(call, state=State.PENDING, waiters=1) if unfinished else call)

    def rewound(view: Membership) -> Membership:
        return replace(
            view,
            issued=min(view.issued, first_later.get(view.key, view.issued + 1) - 1),
            completed=min(view.completed, first_unfinished.get(view.key, view.completed + 1) - 1),
            left=view.left if view.left and view.left.at < moment else None,
            verdict=None,
        )

    return replace(
        rank,
        operations=tuple(calls),
        groups=tuple(map(rewound, rank.groups)),
        left=rank.left if rank.left and rank.left.at < moment else None,
        death=rank.death if rank.death and rank.death.at < moment else None,
    )

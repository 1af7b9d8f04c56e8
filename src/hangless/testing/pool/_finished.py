"""Gives a verdict to the ranks that wait for a rank which has finished the step.

The pool has each rank describe itself, applies the diagnosis's rule, and tells the waiting ranks.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis.rules._finished_ranks import find_waits_for_finished
from hangless.record._snapshot import JobSnapshot
from hangless.testing._messages import FailGroups, JobState, RankStatus, Step


def failures(step: Step, finished: set[int], what: str) -> Iterator[tuple[int, FailGroups]]:
    """Each rank of the pool that waits in vain, with the command for it.

    All ranks have sent their `states` since those in `finished` finished `what`.
    """
    # After a shrink, or in a side group, a rank's number in a job is not its number in the pool.
    jobs: dict[str, list[tuple[RankStatus, JobState]]] = defaultdict(list)
    for status in step.statuses:
        for state in status.states or ():
            jobs[state.job].append((status, state))
    for job, members in jobs.items():
        world_size = members[0][1].world_size
        snapshot = JobSnapshot(world_size, time.monotonic(), tuple(state.snapshot for _, state in members))
        pool_ranks = {state.snapshot.rank: status.rank for status, state in members}
        finished_in_job = [rank for rank, pool_rank in pool_ranks.items() if pool_rank in finished]
        if finding := find_waits_for_finished(snapshot, finished_in_job, what):
            for rank in finding.waiting:
                yield pool_ranks[rank], FailGroups(job, finding.groups, finding.verdict)

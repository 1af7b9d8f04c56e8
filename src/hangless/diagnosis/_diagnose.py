"""The diagnosis of a live job."""

from __future__ import annotations

from hangless.diagnosis._finding import Finding
from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._root_cause import RootCauses
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._creation import find_conflicts
from hangless.diagnosis.rules._deadlock import find_deadlocks
from hangless.diagnosis.rules._digests import find_diverged_digests
from hangless.diagnosis.rules._lost_ranks import find_aborts, find_doomed
from hangless.diagnosis.rules._mismatch import find_mismatches
from hangless.diagnosis.rules._network import find_broken, find_unreachable
from hangless.diagnosis.rules._stall_text import Limit
from hangless.diagnosis.rules._stalls import find_stalls
from hangless.diagnosis.rules._stream_deadlock import find_stream_deadlocks
from hangless.diagnosis.rules._taint import find_tainted
from hangless.record._snapshot import JobSnapshot


def diagnose(job: JobSnapshot) -> list[Finding]:
    """What should be raised or logged now. Failures come first, and no two share a group.

    Evidence that may still change is held back for a moment, so ask again while any call is
    pending or any abort is unanswered.
    """
    return examine(JobIndex(job), Limit.WARNING)


def examine(job: JobIndex, last: Limit) -> list[Finding]:
    """Apply the rules, the most certain first; `last` is the lowest bar for a long wait."""
    graph, origins, credit = WaitGraph(job), RootCauses(job), GraceAllowance(job)
    docket = Findings(graph)
    for key in job.groups:
        if verdict := job.verdict(key):
            if job.untold(key):
                docket.fail(verdict, [key], docket.waits_in([key]))
            docket.close(verdict, [key])
    find_aborts(graph, origins, docket)
    find_conflicts(job, docket)
    find_diverged_digests(job, docket)
    find_mismatches(graph, docket)
    find_doomed(graph, origins, docket)
    find_unreachable(graph, docket)
    find_stream_deadlocks(graph, docket)
    find_deadlocks(graph, origins, credit, docket)
    if not job.ended:  # Its end broke the connections.
        find_broken(graph, docket)
    find_stalls(graph, origins, credit, docket, Limit.TIMEOUT)
    find_stalls(graph, origins, credit, docket, last)
    find_tainted(graph, docket)
    return docket.findings()

"""The diagnosis of a live job, and the order of its rules."""

from __future__ import annotations

from msgspec.structs import replace

from hangless.diagnosis._finding import Finding
from hangless.diagnosis._findings import Findings
from hangless.diagnosis._linked_text import with_home_jobs, without_blame_for
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._root_cause import RootCauses
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._creation import find_conflicts
from hangless.diagnosis.rules._deadlock import find_deadlocks
from hangless.diagnosis.rules._digests import find_diverged_digests
from hangless.diagnosis.rules._dtypes import dtype_warnings
from hangless.diagnosis.rules._gpu_faults import find_gpu_faults
from hangless.diagnosis.rules._lost_ranks import find_aborts, find_lost_ranks
from hangless.diagnosis.rules._mismatch import find_mismatches
from hangless.diagnosis.rules._network import find_broken, find_unreachable
from hangless.diagnosis.rules._stall_text import Limit
from hangless.diagnosis.rules._stalls import find_stalls
from hangless.diagnosis.rules._stream_deadlock import find_stream_deadlocks
from hangless.diagnosis.rules._taint import find_tainted
from hangless.diagnosis.rules._unseen_calls import find_lost_to_graphs
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause


def diagnose(job: JobSnapshot) -> list[Finding]:
    """What should be raised or logged now. Failures come first, and no two share a group.

    Evidence that may still change is held back for a moment, so ask again while any call is
    pending or any abort is unanswered.
    """
    index = JobIndex(job)
    return apply_rules(index, Limit.WARNING) + dtype_warnings(index)


def apply_rules(job: JobIndex, lowest_limit: Limit) -> list[Finding]:
    """Runs all rules, the most certain first, since the first to fail a group decides its verdict.

    `lowest_limit` says which waits are reported although they have not timed out.
    """
    graph = WaitGraph(job)
    root_causes = RootCauses(job)
    allowance = GraceAllowance(job)
    findings = Findings(graph)
    # A group that has failed on one member keeps that verdict, and the others get the same.
    for key in job.groups:
        if verdict := job.verdict(key):
            if job.members_without_verdict(key):
                findings.fail(verdict, [key], findings.waits_in([key]))
            findings.close(verdict, [key])
    find_aborts(graph, root_causes, findings)
    # A rank that has lost a call to its GPU is out of step. But a mismatch can cause a sticky fault.
    find_gpu_faults(graph, root_causes, findings, sticky=False)
    find_conflicts(job, findings)
    find_diverged_digests(job, findings)
    find_mismatches(graph, findings)
    find_gpu_faults(graph, root_causes, findings, sticky=True)
    find_lost_ranks(graph, root_causes, findings)
    find_lost_to_graphs(job, root_causes, findings)
    find_unreachable(graph, findings)
    find_stream_deadlocks(graph, findings)
    find_deadlocks(graph, root_causes, allowance, findings)
    if not job.ended:  # The end of a job breaks its connections, which is no fault.
        find_broken(graph, findings)
    find_stalls(graph, root_causes, allowance, findings, Limit.TIMEOUT)
    find_stalls(graph, root_causes, allowance, findings, lowest_limit)
    find_tainted(graph, findings)
    results = findings.results()
    if results and any(rank.links for rank in job.ranks.values()):
        return [_with_other_jobs(job, finding) for finding in results]
    return results


def _with_other_jobs(job: JobIndex, finding: Finding) -> Finding:
    """The finding with what is known of the other jobs that the ranks' processes are in."""
    verdict = finding.verdict
    if verdict.cause is Cause.ABSENT:
        suspects = (job.rank(rank) for rank in finding.inspect)
        unseen = [
            rank
            for rank in suspects
            if rank.waits_elsewhere and not any(job.groups[call.group].job for call in job.pending[rank.rank])
        ]
        if unseen:
            verdict = without_blame_for(verdict, unseen)
    return replace(finding, verdict=with_home_jobs(verdict, job.ranks.values()))

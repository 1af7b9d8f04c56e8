"""The rule for groups that need a rank whose GPU has failed, although the rank may live on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.diagnosis.model._root_cause import RootCause, RootCauses
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._lost_rank_text import lost_rank_verdict
from hangless.record._snapshot import CUDA_PART, POINT_TO_POINT, GpuFault

_Needed = tuple[int, set[int | None]]
"""Of a group's pending calls, the last collective's number, and the ranks at either end of a message."""


def find_gpu_faults(graph: WaitGraph, root_causes: RootCauses, findings: Findings, *, sticky: bool) -> None:
    """Fails the groups whose calls met such a fault, and the groups held up behind those.

    A sticky fault also fails each group in which a CUDA call needs that rank. The rank's other groups work
    on, so that it can still tell its peers what has happened.
    """
    job = graph.job
    by_root_cause: dict[RootCause, list[str]] = defaultdict(list)
    seen: set[str] = set()
    needed: dict[str, _Needed] = {}  # Worked out once for each group, since thousands of ranks may ask.
    faults = [(fault, rank.rank) for rank in job.ranks.values() for fault in rank.gpu_faults]
    for fault, rank in sorted(faults, key=lambda pair: pair[0].at):
        if fault.is_sticky != sticky:
            continue
        keys = list(_failed_groups(job, findings, rank, fault, seen, needed))
        if not keys:
            continue
        if root_cause := root_causes.of_gpu_fault(rank, fault):
            by_root_cause[root_cause] += keys
        else:
            findings.hold(keys)
    for root_cause, keys in by_root_cause.items():
        # A rank that is named waits for nobody: it only cannot see its calls end.
        named = {root_cause.rank, *root_cause.alike}
        waits = [wait for wait in findings.waits_in(keys) if wait.rank not in named]
        held = [wait.rank for wait in waits if graph.blocks_its_rank(wait)]
        waits += graph.waits_behind(held, {*findings.closed, *keys})
        keys = list(dict.fromkeys([*keys, *(wait.call.group for wait in waits)]))
        findings.fail(lost_rank_verdict(job, [root_cause], waits, keys), keys, waits)


def _failed_groups(
    job: JobIndex, findings: Findings, rank: int, fault: GpuFault, seen: set[str], needed: dict[str, _Needed]
) -> Iterator[str]:
    """The CUDA parts that this fault fails, of those that no rule and no earlier fault has dealt with.

    It adds those that it deals with to `seen`.
    """
    for view in job.ranks[rank].groups:
        key = view.key
        if not key.endswith(CUDA_PART) or key in findings.closed or key in seen or rank not in job.views[key]:
            continue
        if key in fault.groups:
            seen.add(key)
            if job.members_without_verdict(key):
                yield key
        elif fault.is_sticky:
            if key not in needed:
                needed[key] = _needed_by(findings.waits_in([key]))
            last_seq, in_messages = needed[key]
            if job.completed(rank, key) < last_seq or rank in in_messages:
                seen.add(key)
                yield key


def _needed_by(waits: list[Wait]) -> _Needed:
    messages = [wait for wait in waits if wait.call.kind in POINT_TO_POINT]
    last_seq = max((wait.call.seq for wait in waits if wait.call.kind not in POINT_TO_POINT), default=-1)
    return last_seq, {rank for wait in messages for rank in (wait.rank, wait.call.peer)}

"""The rules for groups that a rank aborted, and for calls that need a rank which died, exited or raised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model._job_index import SAME_EVENT_WINDOW, JobIndex
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._root_cause import RootCause, RootCauses
from hangless.diagnosis.model._stream_waits import STREAM_SETTLE_DELAY, may_have_done_its_part
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.model._watched import is_sampled_since
from hangless.diagnosis.rules._lost_rank_text import lost_rank_verdict
from hangless.record._snapshot import POINT_TO_POINT, Kind
from hangless.record._verdict import Cause, Verdict

_IN_FLIGHT_TIMEOUT = 1.0
"""How long the last bytes of a rank that has left may take to reach another host.

A call that is still blocked after that fails.
"""
_WATCHED_SETTLE_DELAY = 0.15
"""A watched call on the CPU that needs nothing more from other ranks is seen to finish within this time."""
_RECENT_EXIT = 10.0
"""A rank that ended well longer than this before a watched call broke is not blamed through another group."""
EXIT_STATUS_TIMEOUT = 4.0
"""How long a verdict waits for the end of a process whose exit status nothing else tells.

Python's teardown takes up to a second with torch loaded, and longer on a busy host.
"""


def find_aborts(graph: WaitGraph, root_causes: RootCauses, findings: Findings) -> None:
    """Fails the groups that a member has aborted. Groups with one root cause share a verdict."""
    job = graph.job
    by_root_cause: dict[RootCause, list[str]] = defaultdict(list)
    for key in job.groups:
        aborts = [(view.abort, rank) for rank, view in job.views[key].items() if view.abort]
        if not aborts or key in findings.closed:
            continue
        abort, rank = min(aborts, key=lambda pair: pair[0].at)
        root_cause = root_causes.of_abort(rank, abort)
        if root_cause and job.members_without_verdict(key):
            by_root_cause[root_cause].append(key)
        else:
            findings.hold([key])
    for root_cause, keys in by_root_cause.items():
        waits = findings.waits_in(keys)
        findings.fail(lost_rank_verdict(job, [root_cause], waits, keys), keys, waits)


def find_lost_ranks(graph: WaitGraph, root_causes: RootCauses, findings: Findings) -> None:
    """Fails the groups with a call that needs a gone rank, and the groups held up behind those."""
    job = graph.job
    # By group, the calls that can never finish, and the gone ranks that are the reason.
    cannot_finish: dict[str, list[Wait]] = defaultdict(list)
    lost: dict[str, set[int]] = defaultdict(set)
    needs: set[Need] = set()
    # Groups that have failed are skipped. So are held ones while a GPU has an error, since a rank may have
    # left only because of that.
    has_gpu_fault = any(rank.gpu_faults for rank in job.ranks.values())
    skipped = {key for key, verdict in findings.closed.items() if verdict or has_gpu_fault}
    for wait in graph.waits:
        key = wait.call.group
        if key in skipped or not job.gone(key):
            continue
        shared = wait.call.kind not in POINT_TO_POINT  # One answer holds for all in a collective.
        missed = () if shared and wait.need in needs else _needed_gone_ranks(job, wait)
        if ranks := [rank for rank in missed if not may_have_done_its_part(job, wait, rank)]:
            lost[key].update(ranks)
            cannot_finish[key] += wait.need.waits if shared else [wait]
        needs.add(wait.need)
    for wait in graph.waits:
        key = wait.call.group
        if not wait.broken or key in cannot_finish or key in findings.closed:
            continue
        if ranks := _ranks_that_broke(job, wait):
            lost[key].update(ranks)
            cannot_finish[key] += wait.need.waits

    # Groups that fail for one cause, with the same culprits, share a verdict.
    cases: dict[tuple[Cause, tuple[int, ...]], tuple[list[RootCause], list[str]]] = {}
    for key, waits in cannot_finish.items():
        found = [root_causes.of_gone(rank, key) for rank in sorted(lost[key])]
        known = [root_cause for root_cause in found if root_cause]
        if len(known) < len(found):  # A signal, or a GPU's error, may yet turn out to have another cause.
            findings.hold([key])
            continue
        first = _earliest(known, any_one=all(wait.need.any_one for wait in waits))
        if _awaits_exit_status(job, min(first, key=lambda root_cause: root_cause.at), waits):
            findings.hold([key])
            continue
        verdict = first[0].verdict
        culprits = verdict.culprits if verdict else tuple(root_cause.rank for root_cause in first)
        _, keys = cases.setdefault((first[0].cause, culprits), (first, []))
        keys.append(key)

    for first, keys in sorted(cases.values(), key=lambda case: case[0][0].at):
        waits = [wait for key in keys for wait in cannot_finish[key]]
        held = [wait.rank for wait in waits if graph.blocks_its_rank(wait)]
        waits += [
            wait for wait in graph.waits_behind(held, findings.closed) if wait.call.group not in cannot_finish
        ]
        keys = list(dict.fromkeys(wait.call.group for wait in waits))
        findings.fail(lost_rank_verdict(job, first, waits, keys), keys, waits)


def _awaits_exit_status(job: JobIndex, root_cause: RootCause, waits: Sequence[Wait]) -> bool:
    """Whether the verdict on this rank is put off, since its process is about to end and show its status."""
    left = root_cause.departure
    if left is None or not left.status_follows or job.ranks[root_cause.rank].death or job.ended:
        return False
    return job.now < left.at + EXIT_STATUS_TIMEOUT and not any(wait.call.overdue for wait in waits)


def _needed_gone_ranks(job: JobIndex, wait: Wait) -> list[int]:
    """The gone ranks without which this call cannot complete."""
    call = wait.call
    gone = job.gone(call.group)
    if call.kind not in POINT_TO_POINT:
        last_seen_blocked = max(other.blocked_at for other in wait.need.waits)
        behind = [rank for rank in gone if job.completed(rank, call.group) < call.seq]
        if job.groups[call.group].watched:
            return _missed_by_watched_call(job, wait, behind, last_seen_blocked)
        needed = []
        for rank in behind:
            # Without a ledger, it may have finished this call before it went.
            is_certain = job.ranks[rank].has_ledger or call.kind is Kind.CREATE
            if is_certain or last_seen_blocked > gone[rank] + _in_flight_time(job, wait, rank):
                needed.append(rank)
        return needed
    if call.partner is not None:
        peers = [call.partner] if call.partner in gone else []
    else:
        # A receive from anyone is lost only when no other member is left.
        peers = list(gone) if wait.need.ranks == (wait.rank,) else []
    # What a peer sent before it went may still be in the buffer.
    is_blocked_since = all(call.blocked_at > gone[rank] + _in_flight_time(job, wait, rank) for rank in peers)
    return peers if is_blocked_since else []


def _missed_by_watched_call(
    job: JobIndex, wait: Wait, ranks: list[int], last_seen_blocked: float
) -> list[int]:
    """Of gone ranks that are not on record as having finished a watched collective, those that it needs."""
    key = wait.call.group
    gone = job.gone(key)
    if not ranks or any(other.broken for other in wait.need.waits):
        return ranks
    settle_delay = STREAM_SETTLE_DELAY if wait.call.on_stream else _WATCHED_SETTLE_DELAY
    if wait.call.kind is Kind.CREATE:  # Torch does not always wait for the members there.
        has_waited = any(other.waited > settle_delay for other in wait.need.waits)
        return [rank for rank in ranks if has_waited and last_seen_blocked > gone[rank] + settle_delay]
    waits_for_nobody_else = all(other in gone for other in wait.need.ranks) and not wait.need.silent
    last_arrival = max(call.issued_at for call in job.calls[key][wait.call.seq].values())

    def is_needed(rank: int) -> bool:
        state = job.ranks[rank]
        is_record_whole = state.has_ledger and is_sampled_since(state, gone[rank])
        if is_record_whole or not job.left_cleanly(rank, key):
            return last_seen_blocked > gone[rank]
        # It ended well and unseen, as by `os._exit(0)`, so it may have done its part.
        return waits_for_nobody_else and last_seen_blocked > max(gone[rank], last_arrival) + settle_delay

    return list(filter(is_needed, ranks))


def _in_flight_time(job: JobIndex, wait: Wait, rank: int) -> float:
    """How long the last bytes of a rank that left of its own accord may still be on their way."""
    unmatched = wait.call.kind in POINT_TO_POINT and wait.call.matched is None
    if not job.spans_hosts or unmatched or wait.broken:
        return 0.0
    view = job.views[wait.call.group].get(rank)
    return _IN_FLIGHT_TIMEOUT if job.ranks[rank].left or (view and view.left) else 0.0


def _ranks_that_broke(job: JobIndex, wait: Wait) -> list[int]:
    """The gone ranks whose closed connections gave this call its error.

    They may have done their part, but its last bytes are lost.
    """
    call = wait.call
    gone = job.gone(call.group)
    if not gone and job.groups[call.group].watched:
        return _ranks_that_broke_other_groups(job, wait)
    peer = call.partner
    if call.kind in POINT_TO_POINT and peer is not None and peer in gone:
        return [peer]
    died = []
    for rank, gone_at in gone.items():
        death = job.ranks[rank].death
        if death and death.at == gone_at:  # It did not leave first.
            died.append(rank)
    if died:
        return died
    # One that left in good order may be innocent, until all others are known to have outlived the error.
    return list(gone) if not wait.need.silent and job.all_alive_since(call.group, call.error_at) else []


def _ranks_that_broke_other_groups(job: JobIndex, wait: Wait) -> list[int]:
    """For a watched call. Of several groups, the one whose asynchronous call has failed is only a guess."""
    call = wait.call
    views = job.ranks[wait.rank].groups
    ended = [
        (view, rank, at) for view in views for rank, at in job.gone(view.key).items() if job.ranks[rank].death
    ]
    if failed := {rank for _, rank, _ in ended if not job.left_cleanly(rank, call.group)}:
        return sorted(failed)
    if wait.need.silent or not job.all_alive_since(call.group, call.error_at):
        return []
    recent = ((view, rank) for view, rank, at in ended if at > call.error_at - _RECENT_EXIT)
    return sorted({rank for view, rank in recent if job.completed(rank, view.key) < view.issued})


def lost_sender(job: JobIndex, root_causes: RootCauses, waits: Sequence[Wait]) -> Verdict | None:
    """The verdict on a failed rank whose message one of these receives from anyone may be missing, if any."""
    for key in dict.fromkeys(wait.call.group for wait in waits if wait.need.any_one):
        found = (root_causes.of_gone(rank, key) for rank in job.gone(key))
        if failed := [root_cause for root_cause in found if root_cause and _failed(root_cause)]:
            return lost_rank_verdict(job, _earliest(failed, any_one=True), waits, [key])
    return None


def _failed(root_cause: RootCause) -> bool:
    """Whether the rank did anything but exit of its own accord."""
    return root_cause.cause is not Cause.EXITED or root_cause.verdict is not None


def _earliest(root_causes: list[RootCause], *, any_one: bool) -> list[RootCause]:
    """The earliest cause, with those of the ranks that went in the same way at the same time."""
    if any_one:  # Those that exited may have had nothing more to send.
        root_causes = [root_cause for root_cause in root_causes if _failed(root_cause)] or root_causes
    first = min(root_causes, key=lambda root_cause: root_cause.at)
    if first.verdict:
        return [first]
    window = float("inf") if any_one and first.cause is Cause.EXITED else SAME_EVENT_WINDOW
    alike = {
        o.rank: o
        for o in root_causes
        if o.cause is first.cause and not o.verdict and o.at <= first.at + window
    }
    return [alike[rank] for rank in sorted(alike)]

"""The rule for calls that disagree: in their arguments, pair by pair in their sizes, or in their lines.

An engine only sees that calls differ, and stops. This rule works out the sides, and waits a little for late
ranks so that it blames the right one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import attrgetter

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis._parting import parting
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT, JobIndex, minority
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.model._watched import is_sampled_since
from hangless.diagnosis.rules import _next_steps as next_steps
from hangless.diagnosis.rules._pairwise_sizes import describe_pairs, disagreeing_pairs, odd_one_out
from hangless.record._agreement import AGREEMENT, PAIRWISE_KINDS, Field, kinds_with
from hangless.record._snapshot import Kind, Operation, State
from hangless.record._verdict import Cause, Verdict

Calls = dict[int, Operation]
"""The calls of one collective, by rank."""

_WITH_SIGNATURE = kinds_with(Field.SIGNATURE)
_FINGERPRINT_GETTERS = {
    kind: attrgetter("kind", *(field.value for field in row.fields)) for kind, row in AGREEMENT.items()
}
_ARGUMENTS_TIMEOUT = 0.1
"""How long a verdict waits for ranks to record their sizes, where those would only improve its text."""
_MAX_SIZES_SHOWN = 8
# Of calls that are equal in all these, only one needs its fingerprint taken.
_compared_fields = attrgetter("state", "kind", "peer", "dtype", "reduce_op", "count", "itemsize", "signature")


def find_mismatches(graph: WaitGraph, findings: Findings) -> None:
    """Fails the groups in which a collective's calls disagree, or a message does not fit its receive."""
    job = graph.job
    for key in job.groups:
        if key not in findings.closed and (seqs := _to_compare(job, key)):
            _check_collectives(job, key, seqs, findings)
    for rank in job.ranks.values():
        for call in rank.operations:
            key = call.group
            is_refused_receive = call.mismatch and call.kind is Kind.RECV
            if is_refused_receive and not findings.closed.get(key) and job.members_without_verdict(key):
                findings.fail(_too_large(job, rank.rank, call), [key], findings.waits_in([key]))


def _to_compare(job: JobIndex, key: str) -> list[int]:
    """The numbers of the group's collectives that may disagree, in order.

    Nothing has compared those of a watched group, so at the end of the job the finished ones count too.
    """
    is_last_chance = job.ended and job.groups[key].watched
    return sorted(job.calls[key] if is_last_chance else job.unsettled.get(key, ()))


def _check_collectives(job: JobIndex, key: str, seqs: list[int], findings: Findings) -> None:
    """Fails the group at its first mismatch, and warns about earlier calls from different lines."""
    warned_sites: set[Hashable] = set()
    is_watched = job.groups[key].watched
    for seq in seqs:
        calls = job.calls[key][seq]
        # The warning below is due even if no member is left to be told of a mismatch.
        is_wanted = job.members_without_verdict(key) or (is_watched and job.ended)
        if is_wanted and _disagree(job, key, calls):
            if verdict := _verdict(job, key, seq, calls):
                findings.fail(verdict, [key], findings.waits_in([key]))
            else:
                findings.hold([key])
            return
        if _all_show_other_lines(job, key, calls):
            sites = frozenset((rank, call.site) for rank, call in calls.items())
            if sites not in warned_sites:
                warned_sites.add(sites)
                findings.warn_without_wait(_different_lines(job, calls), key)


def _disagree(job: JobIndex, key: str, calls: Calls) -> bool:
    """Whether an engine saw these calls disagree, or their records show that they do."""
    distinct = {_compared_fields(call): call for call in calls.values()}
    is_watched = job.groups[key].watched
    unchecked = {fingerprint(call) for call in distinct.values() if is_watched or call.state is State.PENDING}
    if len(unchecked) > 1 or any(call.mismatch for call in calls.values()):
        return True
    # On a stream no engine compares sizes, but each rank records its own once the call stalls.
    first = next(iter(calls.values()))
    if first.on_stream and first.kind in PAIRWISE_KINDS:
        return bool(disagreeing_pairs(job.groups[key].members, calls))
    return False


def fingerprint(call: Operation) -> Hashable:
    """A value that is equal on all ranks whose calls of one collective agree."""
    if call.on_stream and call.tag:  # A watched call has no digest.
        return call.tag
    # An imported call may be of a kind that has no row.
    getter = _FINGERPRINT_GETTERS.get(call.kind)
    return getter(call) if getter else call.kind


def _verdict(job: JobIndex, key: str, seq: int, calls: Calls) -> Verdict | None:
    """The verdict on a collective whose calls disagree.

    None while ranks or arguments that could change it are still to come.
    """
    members = job.groups[key].members
    gone = job.gone(key)
    late = [rank for rank in members if not (rank in calls or rank in gone or rank in job.silences)]
    silent = [rank for rank in job.silent_members(key) if rank not in calls]
    silence = silent_hosts.longest_silence(job, silent)
    kinds = {call.kind for call in calls.values()}
    sides = list(text.fold((rank, fingerprint(call)) for rank, call in calls.items()).values())
    pairs = disagreeing_pairs(members, calls) if len(sides) == 1 and kinds <= PAIRWISE_KINDS else []
    by_line = len(sides) == 1 and any(call.sites_differ for call in calls.values())
    if by_line:
        sides = evidence.lines_of(calls)

    # The wait for more evidence is counted from the time at which the calls first disagreed.
    last = max(call.issued_at for call in calls.values())
    if len(sides) > 1:
        since = sorted(min(calls[rank].issued_at for rank in side) for side in sides)[1]
    elif pairs:
        since = min(max(calls[p.sender].issued_at, calls[p.receiver].issued_at) for p in pairs)
    elif silent or all(job.issued(rank, key) >= seq for rank in late):
        since = max([last, *(job.ranks[rank].changed_at for rank in late)])
    else:
        since = job.now  # The rank that differs was read before it made its call.
    records_sizes = len(kinds) == 1 and not job.groups[key].watched
    lacks_sizes = records_sizes and any(
        not (call.arguments or rank in gone or rank in job.silences) for rank, call in calls.items()
    )
    incomplete = (
        late
        or (silence and silent_hosts.may_be_late_heartbeat(silence))
        or (lacks_sizes and kinds <= PAIRWISE_KINDS and len(sides) == 1)
        or (lacks_sizes and kinds <= _WITH_SIGNATURE and job.now < last + _ARGUMENTS_TIMEOUT)
    )
    overdue = any(call.overdue for call in calls.values())
    if incomplete and job.now < since + LATE_RANK_TIMEOUT and not overdue:
        return None
    # In a watched group, a rank that seems late may only be yet to sample the call. It has been asked to.
    unsampled = {
        rank for rank in late if job.groups[key].watched and not is_sampled_since(job.rank(rank), last)
    }
    if unsampled and not overdue:
        waiting = (job.ranks[rank] for rank, call in calls.items() if call.state is State.PENDING)
        if job.now < max((rank.changed_at for rank in waiting), default=0.0) + LATE_RANK_TIMEOUT:
            return None
    late = [rank for rank in late if rank not in unsampled]

    if by_line and len(sides) > 1:
        return _different_lines(job, calls, len(silent), parting(calls.items()))
    if pairs:
        culprits = () if job.silent_members(key) else odd_one_out(members, calls, pairs)
    else:
        culprits = minority(sides, len(silent) + len(unsampled))
    who = text.ranks(culprits)
    if pairs:
        headline = (
            f"{who} passed sizes that do not fit the others'" if culprits else "ranks disagree on sizes"
        )
    elif len(kinds) > 1:
        headline = (
            f"{who} called a different collective" if culprits else "ranks called different collectives"
        )
    elif silent and len(sides) == 1:
        headline = "ranks made different calls"
    else:
        headline = f"{who if culprits else 'ranks'} called {next(iter(kinds))} with different arguments"
    notes = [text.sentence(f"{text.ranks(late)} had not made this call yet")] if late else []
    history = evidence.divergence(job, [key], before=seq)
    threads = next_steps.shared_by_threads(job, calls)
    if not history and not threads and seq > 1:
        notes.append(evidence.agreement(job, key, seq - 1))
    if not any(call.mismatch for call in calls.values()) and any(c.on_stream for c in calls.values()):
        notes.append(untrusted_outputs_note(seq))
    elif job.groups[key].watched and any(call.state is State.DONE for call in calls.values()):
        notes.append("The call has returned on some ranks or on all. Its results cannot be trusted.")
    if pairs:
        notes.append("Make each rank expect from a peer what that peer sends. Exchange the sizes first.")
    else:
        notes += threads or [next_steps.after_mismatch(calls, culprits)]
    message = text.compose(
        f"{headline} ({evidence.place(job, next(iter(calls.values())))})",
        side_by_side(
            calls, [list(calls)] if by_line else sides, sizes=len(kinds) == 1 and kinds <= _WITH_SIGNATURE
        ),
        describe_pairs(pairs),
        [] if threads else parting(calls.items()),  # The stacks of two threads have nothing in common.
        _engine_note(calls) if silent or (len(sides) == 1 and not pairs) else [],
        [] if culprits else silent_hosts.cannot_be_seen(job, silent),
        history,
        notes,
    )
    return Verdict(Cause.MISMATCH, culprits, message)


def untrusted_outputs_note(seq: int) -> str:
    """The warning for mismatched CUDA calls, which have already been launched."""
    return f"Outputs from CUDA operation {seq} on cannot be trusted, nor anything computed from them."


def _engine_note(calls: Calls) -> list[str]:
    """The engine's own description of the sides, for when the records do not show them."""
    return [f"The engine saw: {call.error}" for call in calls.values() if call.mismatch and call.error][:1]


def side_by_side(calls: Calls, sides: Sequence[list[int]], *, sizes: bool = False) -> list[str]:
    """A table of the calls, the largest side first. With `sizes`, it has their bytes by rank too."""
    words = evidence.cached_cells(lambda call: (str(call.kind), text.arguments(call), evidence.whence(call)))

    def cells(call: Operation) -> evidence.Cells:
        kind, arguments, line = words(call)
        return kind, arguments, _sizes(call) if sizes else "", line

    # Sides take turns, so that a side with many different rows cannot crowd out another.
    ordered = sorted(sides, key=len, reverse=True)
    ranks = [side[0] for side in ordered] + [rank for side in ordered for rank in side[1:]]
    return text.table((rank, cells(calls[rank])) for rank in ranks)


def _sizes(call: Operation) -> str:
    """What the call's signature stands for, if the rank has recorded that."""
    if call.arguments is None:
        return ""
    sizes = call.arguments.sends if call.kind is Kind.REDUCE_SCATTER else call.arguments.receives
    if call.arguments.text or not sizes:
        return text.clean(call.arguments.text, 80)
    more = ", ..." if len(sizes) > _MAX_SIZES_SHOWN else ""
    return f"bytes by rank: {', '.join(map(str, sizes[:_MAX_SIZES_SHOWN]))}{more}"


def _all_show_other_lines(job: JobIndex, key: str, calls: Calls) -> bool:
    """Whether all members have this call on record, and reached it from different lines."""
    return (
        len(calls) == len(job.groups[key].members)
        and all(call.sites_differ or (call.site and call.site.by_torch) for call in calls.values())
        and len(evidence.lines_of(calls)) > 1
    )


def _different_lines(job: JobIndex, calls: Calls, silent: int = 0, stacks: Sequence[str] = ()) -> Verdict:
    """The verdict on calls that agree in all but their lines. `silent` ranks may be on either side."""
    sides = evidence.lines_of(calls)
    call = next(iter(calls.values()))
    culprits = minority(sides, silent)
    who = text.ranks(culprits) if culprits else "ranks"
    lines = "a different line" if culprits else "different lines"
    message = text.compose(
        f"{who} reached {call.kind} from {lines} ({evidence.place(job, call)})",
        side_by_side(calls, sides),
        stacks,
        [
            "The arguments agree, so a skipped or extra call may be mixing unrelated values (call_sites).",
            "Make all ranks reach their reductions in the same order.",
        ],
    )
    return Verdict(Cause.MISMATCH, culprits, message)


def _too_large(job: JobIndex, rank: int, receive: Operation) -> Verdict:
    """The verdict on a message that is larger than its receive.

    Either side may be wrong, so it blames none.
    """
    sender = receive.partner
    sends = [
        call
        for call in (job.rank(sender).operations if sender is not None else ())
        if (call.kind, call.group, call.peer, call.tag) == (Kind.SEND, receive.group, rank, receive.tag)
    ]
    # Sends match in order, so it is the oldest unfinished one, or else the last.
    send = next((call for call in sends if call.state is not State.DONE), sends[-1] if sends else None)
    rows = [(sender, send)] if sender is not None and send else []
    message = text.compose(
        f"{'a rank' if sender is None else text.ranks([sender])} sent {receive.offered} bytes, "
        f"but {text.ranks([rank])} has room for {receive.nbytes} ({evidence.place(job, receive)})",
        text.table(
            (r, (str(c.kind), text.arguments(c), evidence.whence(c))) for r, c in [*rows, (rank, receive)]
        ),
        ["Receive into a tensor as large as the message. If sizes vary, send the size first."],
    )
    return Verdict(Cause.MISMATCH, (), message)

"""The rule for calls on CUDA streams that disagree, whether they hang or have long finished.

Nothing compares such calls before their launch. Instead each has in its `tag` a digest of itself and all
before it. So ranks that agree at one operation agreed at all earlier ones, and ranks that differ at one will
differ at all later ones.
"""

from __future__ import annotations

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis._findings import Findings
from hangless.diagnosis._parting import parting
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._job_index import LATE_RANK_TIMEOUT, JobIndex, minority
from hangless.diagnosis.rules._mismatch import Calls, side_by_side, untrusted_outputs_note
from hangless.diagnosis.rules._next_steps import after_mismatch
from hangless.record._agreement import CHECKPOINT_STRIDES
from hangless.record._snapshot import State
from hangless.record._verdict import Cause, Verdict

_REFUSAL_TIMEOUT = 0.1
"""How old a difference between unfinished calls must be before it counts.

A call whose arguments the backend refuses is on record for a moment, and is no mismatch.
"""


def find_diverged_digests(job: JobIndex, findings: Findings) -> None:
    """Fails the groups in which two ranks have different digests for one operation.

    It does so even when no rank is left to tell, since their results are wrong all the same.
    """
    for key in job.cuda_parts:
        records = job.calls[key]
        differing = [seq for seq, calls in records.items() if len({c.tag for c in calls.values()}) > 1]
        if key in findings.closed or not differing:
            continue
        first = min(differing)
        if any(call.mismatch for call in records[first].values()):
            continue  # Refused before its launch, like a call on the CPU.
        # Ranks keep different records, so the earliest disagreement may be one with few votes.
        best_recorded = min(differing, key=lambda seq: (-len(records[seq]), seq))
        votes = {seq: _sides(records, seq) for seq in sorted({first, best_recorded})}
        seq = max(votes, key=lambda seq: sum(map(len, votes[seq])))
        if _has_all_votes(job, key, seq, votes[seq]):
            findings.fail(_verdict(job, key, seq, votes[seq], first), [key], findings.waits_in([key]))
        else:
            findings.hold([key])


def _sides(records: dict[int, Calls], seq: int) -> list[list[int]]:
    """The ranks, grouped by their digest at this operation.

    A rank with no record of it is on the side of any rank that it agrees with later.
    """
    side_of = {rank: call.tag for rank, call in records[seq].items()}
    later = [
        ranks
        for place in sorted(place for place in records if place > seq)
        for ranks in text.fold((rank, call.tag) for rank, call in records[place].items()).values()
    ]
    # Forwards and then backwards, since a rank may be linked to a known one only through a third.
    for ranks in later + later[::-1]:
        if known := [side_of[rank] for rank in ranks if rank in side_of]:
            side_of.update(dict.fromkeys(ranks, known[0]))
    return list(text.fold(sorted(side_of.items())).values())


def _late_members(job: JobIndex, key: str, seq: int) -> list[int]:
    """The members that may still make this call, and have not yet."""
    members = (m for m in job.groups[key].members if m not in job.silences and m not in job.gone(key))
    return [member for member in members if job.issued(member, key) < seq]


def _members_without_side(job: JobIndex, key: str, seq: int, sides: list[list[int]]) -> list[int]:
    """The members that have made this call, and have no record left that shows their side."""
    voters = {rank for side in sides for rank in side}
    return [m for m in job.groups[key].members if m not in voters and job.issued(m, key) >= seq]


def _awaits_shared_checkpoint(job: JobIndex, key: str, seq: int, sides: list[list[int]]) -> bool:
    """Whether the culprit depends on a rank that is ahead, and one of its checkpoints will soon be reached.

    Ledgers are read at different times, so this happens even to ranks that keep in step.
    """
    ahead = _members_without_side(job, key, seq, sides)
    calls = job.calls[key][seq]
    if minority(sides, len(ahead)) or any(call.state is not State.DONE for call in calls.values()):
        return False
    # The verdict on a lost rank would come first, and would not say that outputs cannot be trusted.
    in_use = {key, *(call.group for pending in job.pending.values() for call in pending)}
    if any(job.gone(group) or job.silent_members(group) for group in in_use & job.groups.keys()):
        return False
    slowest = min(job.issued(rank, key) for rank in calls)
    return any(_is_within_reach(job, key, rank, slowest) for rank in ahead)


def _is_within_reach(job: JobIndex, key: str, rank: int, slowest: int) -> bool:
    """Whether the rank is only a little ahead of operation `slowest`, both in calls and in time."""
    # Ranks that stay further apart than the longest stride may never share a checkpoint.
    if job.issued(rank, key) > slowest + CHECKPOINT_STRIDES[-1]:
        return False
    later = (calls[rank] for seq, calls in job.calls[key].items() if seq > slowest and rank in calls)
    return all(job.now - call.issued_at < LATE_RANK_TIMEOUT for call in later)


def _has_all_votes(job: JobIndex, key: str, seq: int, sides: list[list[int]]) -> bool:
    """Whether the verdict is due: all ranks have made this call, or have had their time to."""
    calls = job.calls[key][seq]
    began: dict[int, float] = {}
    for call in calls.values():
        began[call.tag] = min(call.issued_at, began.get(call.tag, call.issued_at))
    # The disagreement began when the second digest appeared.
    age = job.now - sorted(began.values())[1]
    if age >= LATE_RANK_TIMEOUT or any(call.overdue for call in calls.values()):
        return True
    silence = silent_hosts.longest_silence(job, job.silent_members(key))
    if _late_members(job, key, seq) or (silence and silent_hosts.may_be_late_heartbeat(silence)):
        return False
    if _awaits_shared_checkpoint(job, key, seq, sides):
        return False
    return age >= _REFUSAL_TIMEOUT or all(call.state is State.DONE for call in calls.values())


def _verdict(job: JobIndex, key: str, seq: int, sides: list[list[int]], first: int) -> Verdict:
    """The verdict on the sides at operation `seq`. `first` is the earliest on record at which any differ."""
    view = job.groups[key]
    records = job.calls[key]
    side_of = {rank: index for index, side in enumerate(sides) for rank in side}
    late = _late_members(job, key, seq)
    unknown = _members_without_side(job, key, seq, sides)
    silent = [rank for rank in job.silent_members(key) if rank not in side_of]
    culprits = minority(sides, len({*unknown, *silent}))
    who = text.ranks(culprits) if culprits else "ranks"

    def has_all_sides(place: int) -> bool:
        return len({side_of[rank] for rank in records[place] if rank in side_of}) == len(sides)

    # The last operation at which all sides are known to have agreed.
    earlier = sorted((place for place in records if place < first), reverse=True)
    agreed = next(filter(has_all_sides, earlier), 0)
    calls = records[seq]
    kinds = {call.kind for call in calls.values()}
    look_alike = len({text.action(call) for call in calls.values()}) == 1
    shown = side_by_side(calls, [[rank for rank in side if rank in calls] for side in sides], sizes=True)
    if agreed + 1 == seq:
        where = evidence.place(job, next(iter(calls.values())))
        if len(kinds) == 1:
            what = f"called {next(iter(kinds))} with different arguments"
        else:
            what = "called a different collective" if culprits else "called different collectives"
        if look_alike:
            shown.append("The sizes of their other tensors differ.")
    else:
        where = f"{text.group(view)}, somewhere in CUDA operations {agreed + 1}-{seq}"
        what = "made a different call" if culprits else "made different calls"
        lost = "The first call that differs is no longer on record (see buffer_size)."
        shown = [lost] if look_alike else [f"{lost} At operation {seq}:", *shown]

    notes = [text.sentence(f"{text.ranks(late)} had not made this call yet")] if late else []
    history = evidence.divergence(job, [key], before=seq)
    if agreed and not history:
        notes.append(evidence.agreement(job, key, agreed))
    message = text.compose(
        f"{who} {what} ({where})",
        shown,
        parting(calls.items()),
        [] if culprits else silent_hosts.cannot_be_seen(job, silent),
        history,
        [
            *notes,
            untrusted_outputs_note(agreed + 1),
            "To compare calls before they are launched, set the strict option.",
            after_mismatch(calls, culprits),
        ],
    )
    return Verdict(Cause.MISMATCH, culprits, message)

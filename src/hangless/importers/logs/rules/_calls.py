"""Verdicts from the calls and counters that NCCL's watchdog has logged."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex, minority
from hangless.importers._calls import UNNAMED, kind_of
from hangless.importers._diagnose import diagnose_recorded
from hangless.importers._result import Certainty, Conclusion, ImportedJob
from hangless.importers.logs._events import DEFAULT_GROUP, Event, FailedCall, Role
from hangless.importers.logs._job import LoggedJob
from hangless.importers.logs._timeline import Timeline
from hangless.importers.logs.rules import _wording as wording
from hangless.importers.logs.rules._reports import MAY_BE_THE_MAJORITY, doubts_on_absence
from hangless.record._snapshot import POINT_TO_POINT, Kind
from hangless.record._verdict import Area, Cause

_FIRST_CALLS = (
    "The first timeout that the log has of each rank is taken to be its first, and in the same group."
)
# These can finish on some ranks before others have made them.
_ROOTED = frozenset({Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER})


def recorded(timeline: Timeline, job: LoggedJob, imported: ImportedJob) -> Conclusion | None:
    """The verdict that dumps with these calls would get, less whatever certainty the log cannot support."""
    found = diagnose_recorded(imported)
    if not found:
        return None
    culprits = found.verdict.culprits
    logged = timeline.with_role(Role.TIMED_OUT, Role.PROGRESS)
    assumptions = [*job.assumptions, *(event.assumption for event in logged)]
    if found.verdict.cause is Cause.ABSENT:
        if timeline.waiting.intersection(culprits):
            return None
        assumptions += doubts_on_absence(timeline, culprits)
    elif (
        found.verdict.cause is Cause.MISMATCH and culprits and not _is_clear_minority(timeline, job, culprits)
    ):
        assumptions.append(MAY_BE_THE_MAJORITY)
    assumed = tuple(filter(None, dict.fromkeys(assumptions)))
    certainty = found.certainty
    if assumed:  # Without a culprit, no rank can be wrongly blamed.
        certainty = (
            Certainty.LIKELY if certainty is Certainty.CERTAIN and not culprits else Certainty.POSSIBLE
        )
    return replace(
        found,
        certainty=certainty,
        area=None if found.verdict.cause is Cause.ABSENT else Area.CODE,
        quotes=tuple(event.place.quote for event in _telling_lines(logged, culprits)),
        assumptions=assumed,
    )


def _is_clear_minority(timeline: Timeline, job: LoggedJob, culprits: Collection[int]) -> bool:
    """Whether the culprits stay a minority, whatever the ranks without a line did."""
    call = job.first_calls.get(min(culprits))
    if not (call and call.group == DEFAULT_GROUP and timeline.roster.is_size_known):
        return False
    named = [other for other in job.first_calls.values() if other.kind is not UNNAMED]
    present = sum((other.group, other.seq) == (call.group, call.seq) for other in named)
    unseen = timeline.roster.size - present
    return len(culprits) + unseen < present - len(culprits)


def _telling_lines(events: list[Event], culprits: Collection[int]) -> list[Event]:
    """Lines of the culprits, then of the others. A rank's counters are quoted only if it has no timeout."""
    timed_out = {event.rank for event in events if event.role is Role.TIMED_OUT}
    events = [event for event in events if event.role is Role.TIMED_OUT or event.rank not in timed_out]
    return [
        *wording.some(event for event in events if event.rank in culprits)[:3],
        *wording.some(event for event in events if event.rank not in culprits),
    ]


def _first_timeouts(timeline: Timeline) -> dict[int, tuple[FailedCall, Event]]:
    """Each rank's earliest timeout in a call whose kind is logged."""
    first: dict[int, tuple[FailedCall, Event]] = {}
    for event in timeline.with_role(Role.TIMED_OUT):
        call = event.detail
        if event.rank is not None and isinstance(call, FailedCall) and call.op:
            known = first.get(event.rank)
            if not known or (call.seq or 0) < (known[0].seq or 0):
                first[event.rank] = call, event
    return dict(sorted(first.items()))


def out_of_step(timeline: Timeline, job: LoggedJob) -> Conclusion | None:
    """The verdict on ranks of one group that timed out in different collectives."""
    first = _first_timeouts(timeline)
    places = {rank: (call.seq or 0, kind_of(call.op)) for rank, (call, _) in first.items()}
    sides = text.fold(places.items())
    if len(sides) < 2 or any(kind is UNNAMED or kind in POINT_TO_POINT for _, kind in sides):
        return None
    if all(seq for seq, _ in sides):
        is_one_group = len({job.first_calls[rank].group for rank in first}) == 1
    else:  # Before torch 1.12, calls have no number. Two kinds at once then differ in any case.
        tags_agree = all(event.tag and event.tag.group_rank == rank for rank, (_, event) in first.items())
        is_one_group = tags_agree and not any(seq for seq, _ in sides)
    if not is_one_group:
        return None
    # A rank that is not waiting may be the one that all of these wait for.
    culprits = minority(list(sides.values())) if len(first) == timeline.roster.size else ()
    (_, earliest_kind), behind = min(sides.items(), key=lambda side: side[0][0])
    if earliest_kind in _ROOTED and behind[0] not in culprits and all(seq for seq, _ in sides):
        culprits = ()
    who = text.ranks(culprits) if culprits else "the ranks"
    return wording.verdict(
        Cause.MISMATCH,
        culprits,
        Certainty.POSSIBLE,
        f"{who} {'is' if len(culprits) == 1 else 'are'} out of step, and timed out in "
        + ("another call than the rest" if culprits else "different calls"),
        text.table((rank, (event.what,)) for rank, (_, event) in first.items()),
        ["Look for a branch that only some ranks took, or for ranks with different numbers of batches."],
        evidence=_telling_lines([event for _, event in first.values()], culprits),
        area=Area.CODE,
        assumptions=[_FIRST_CALLS, *(event.assumption for _, event in first.values())],
    )


def all_stuck(timeline: Timeline, job: LoggedJob) -> Conclusion | None:
    """The verdict on a call that every rank of the job is known to have entered."""
    calls = list(job.first_calls.values())
    named = [call for call in calls if call.kind is not UNNAMED]
    roster = timeline.roster
    if not (roster.is_size_known and len(calls) == roster.size > 1 and named):
        return None
    if len({(call.group, call.seq) for call in calls}) > 1 or not calls[0].seq:
        return None
    timeouts = timeline.with_role(Role.TIMED_OUT)
    return wording.verdict(
        Cause.TRANSPORT,
        (),
        Certainty.POSSIBLE,
        f"all {roster.size} ranks entered {named[0].kind}, but it did not finish "
        f"({evidence.place(JobIndex(job.snapshot), named[0])})",
        wording.waits(timeline),
        wording.other_reports(timeline, []),
        wording.advice(
            "Look at the network, and for a GPU that is stuck in front of the call (Xid lines in `dmesg "
            "-T`). "
            "The log also does not show each call's root and reduce op, which may differ."
        ),
        evidence=wording.some(timeouts),
        assumptions=[*job.assumptions, *(event.assumption for event in timeouts)],
    )

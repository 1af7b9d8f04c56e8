"""What can be said when the log shows only victims."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.importers._calls import UNNAMED
from hangless.importers._result import Certainty, Conclusion
from hangless.importers.logs._events import Event, Role, Weight
from hangless.importers.logs._job import LoggedJob
from hangless.importers.logs._timeline import Timeline, is_clearly_before, shows_a_wait
from hangless.importers.logs.rules import _wording as wording
from hangless.importers.logs.rules._own_events import is_abort
from hangless.record._verdict import Area, Cause

_LOST_LINES = "A rank that dies or hangs often writes nothing, but its lines may as well have been lost."
_GET_ALL_LOGS = "Give hangless explain the whole logs of all hosts, or the Flight Recorder dumps."


def silent_rank(timeline: Timeline, job: LoggedJob) -> Conclusion | None:
    """Blame the one rank, or the ranks of the one host, for which all the others have waited."""
    silent = _suspects(timeline)
    host = timeline.roster.host_of(min(silent, default=None))
    is_one_host = host and [identity.rank for identity in timeline.roster.ranks_on(host)] == silent
    if len(silent) != 1 and not (is_one_host and len(silent) < len(timeline.waiting)):
        return None
    who = text.ranks(silent) + (f" on {wording.host_list([host])}" if host else "")
    waits = [event for event in timeline.events if shows_a_wait(event)]
    if any(event.role in (Role.TIMED_OUT, Role.PROGRESS) for event in waits):
        cause = Cause.ABSENT
        headline = f"{who} did not come to {_awaited_call(job) or 'a call in which the others timed out'}"
    else:
        cause = Cause.DIED
        headline = f"{who} went away: a connection was closed on every other rank"
    found = wording.verdict(
        cause,
        silent,
        Certainty.POSSIBLE,
        headline,
        [f"Every other rank reports a failed call, and {text.ranks(silent)} reports none.", _LOST_LINES],
        wording.waits(timeline),
        wording.other_reports(timeline, []),
        [f"Read the end of the log of {text.ranks(silent)}."],
        evidence=wording.some([event for event in waits if event.role is not Role.PROGRESS] or waits),
        assumptions=[event.assumption for event in waits],
    )
    return replace(found, suspects=tuple(silent))


def _suspects(timeline: Timeline) -> list[int]:
    """The ranks that report no failed call, if the log is complete enough for that to mean anything."""
    if not timeline.roster.is_size_known or timeline.is_cut_off:
        return []
    if timeline.has_ownerless_call:
        return []  # The line may be a silent rank's.
    if not any(shows_a_wait(event) and event.role is not Role.FOLLOWED for event in timeline.events):
        return []
    set_up = [e for e in timeline.with_role(Role.NETWORK, Role.JOB_FAULT) if e.meaning.area is Area.SETUP]
    if timeline.with_role(Role.TIMED_OUT):  # The job went on after its warnings.
        set_up = [event for event in set_up if not event.may_be_caught]
    if set_up:
        return []
    silent = [rank for rank in range(timeline.roster.size) if rank not in timeline.waiting]
    if any(rank in timeline.last_writers or _may_be_a_victim(timeline, rank) for rank in silent):
        return []
    return silent


def _may_be_a_victim(timeline: Timeline, rank: int) -> bool:
    """Whether the rank began an error that the log does not explain, or ended as victims do."""
    own = timeline.events_of(rank)
    roles = {event.role for event in own}
    if roles & {Role.FAULT, Role.PROGRESS}:
        return False
    timeouts = timeline.with_role(Role.TIMED_OUT) if Role.EXIT in roles else []

    def ended_with_the_victims(event: Event) -> bool:
        is_plain_exit = event.role is Role.EXIT and event.meaning.weight is Weight.WEAK
        return is_plain_exit and any(is_clearly_before(timeout, event) for timeout in timeouts[:1])

    is_aborted = any(map(is_abort, own))
    has_unexplained_error = bool(roles & {Role.CONTEXT, Role.UNCLEAR, Role.NETWORK})
    return has_unexplained_error or is_aborted or any(map(ended_with_the_victims, own))


def _awaited_call(job: LoggedJob) -> str:
    """The call in which most ranks wait, as in "all_reduce (the default group, operation 7)", or ""."""
    calls = [call for call in job.first_calls.values() if call.seq or call.kind is not UNNAMED]
    if not calls:
        return ""
    counts = Counter((call.group, call.seq) for call in calls)
    call = max(calls, key=lambda call: (counts[call.group, call.seq], call.kind is not UNNAMED))
    return f"{call.kind} ({evidence.place(JobIndex(job.snapshot), call)})"


def unknown(timeline: Timeline) -> Conclusion:
    """The last rule: something failed, and the log does not show why."""
    waits = [event for event in timeline.events if shows_a_wait(event)]
    unclear = timeline.with_role(Role.UNCLEAR)
    timeouts = sorted(timeline.with_role(Role.TIMED_OUT), key=lambda event: event.rank is None)
    shown = timeouts or unclear or waits or timeline.with_role(Role.EXIT, Role.FAULT) or timeline.all_events
    alike = [event for event in shown if event.what == shown[0].what]
    if not shown or shown[0].role in (Role.SIGNALLED, Role.CONTEXT, Role.STOP):
        what = "the job's processes were stopped"
    elif shown[0].role is Role.PROGRESS:
        what = "a call timed out or failed on some rank"
    else:
        what = wording.statement(timeline, alike, text.clean(shown[0].what, 150))
    headline = f"{what}; the log does not show why"
    suspects = _suspects(timeline) if timeline.roster.is_size_announced else []
    if len(suspects) >= len(timeline.waiting):  # Too much is missing for silence to stand out.
        suspects = []
    own_advice = next((event.meaning.advice for event in [*unclear, *waits] if event.meaning.advice), "")
    found = wording.verdict(
        Cause.TRANSPORT,
        (),
        Certainty.UNKNOWN,
        headline,
        [f"No failed call is logged on {text.ranks(suspects)}.", _LOST_LINES] if suspects else [],
        wording.waits(timeline),
        wording.other_reports(timeline, alike),
        wording.advice(f"{own_advice} {_GET_ALL_LOGS}".strip()),
        evidence=wording.some([*shown, *unclear, *timeline.with_role(Role.EXIT)[:1]]),
        assumptions=[event.assumption for event in alike],
    )
    return replace(found, suspects=tuple(suspects))

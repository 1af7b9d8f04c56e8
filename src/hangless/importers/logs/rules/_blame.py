"""Words the verdict on the faults and exits that a rule has chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangless.diagnosis import _text as text
from hangless.importers import _calls as calls
from hangless.importers._result import Certainty, Conclusion
from hangless.importers.logs._events import Event
from hangless.importers.logs._timeline import Timeline
from hangless.importers.logs.rules import _wording as wording
from hangless.importers.logs.rules._own_events import most_telling, reason_from_outside
from hangless.record._verdict import Area, Cause

_READ_ITS_LOG = "Read the end of its log."
_IS_REPEATED = "The log has this error more than once, so other ranks may have had it too."
_FIX_IT = "Fix that exception. The errors on other ranks follow from it."


def blame(
    timeline: Timeline, events: Sequence[Event], doubts: Sequence[str], *, has_culprits: bool = True
) -> Conclusion:
    """The verdict on these events. Without `has_culprits` it describes them, and blames no rank."""
    by_rank: dict[int | None, list[Event]] = {}
    for event in events:
        by_rank.setdefault(event.rank, []).append(event)
    best = [most_telling(own) for own in by_rank.values()]
    lead = most_telling(best)
    told = reason_from_outside(timeline, lead) or lead
    alike = [event for event in events if event.what == lead.what]
    if lead.rank is None:  # Of several reports of one fault, some may give its host.
        alike = [event for event in alike if timeline.hosts_of([event])] or alike
    if told is not lead and not timeline.hosts_of(alike):
        alike = [replace(event, process=event.process._replace(host=told.process.host)) for event in alike]
    culprits = [rank for rank in by_rank if rank is not None] if has_culprits else []
    site = calls.site_of(lead.frames)
    is_bug = told.meaning.cause is Cause.RAISED and told.meaning.area is Area.CODE
    return wording.verdict(
        told.meaning.cause,
        culprits,
        Certainty.LIKELY if culprits else Certainty.POSSIBLE,
        wording.statement(timeline, alike, told.what),
        [f"Raised at {text.line(site)}."] if site else [],
        [_IS_REPEATED] if lead.is_repeated and lead.may_be_caught else [],
        _on_local_ranks(alike),
        wording.waits(timeline),
        wording.other_reports(timeline, [lead, told]),
        wording.advice(told.meaning.advice or (_FIX_IT if is_bug else _READ_ITS_LOG)),
        evidence=[*wording.some([told, *best, *events]), *wording.one_wait(timeline)],
        area=told.meaning.area,
        hosts=timeline.hosts_of([*alike, told]) if told.meaning.is_host_fault else [],
        assumptions=[*map(_assumption, by_rank.values()), *doubts] if culprits else [],
    )


def _assumption(events: Sequence[Event]) -> str:
    """What it assumes to blame the rank of these events. One line that states the rank is enough."""
    best = most_telling(events)
    topic = best.meaning.topic
    return min(e.assumption for e in events if e.what == best.what or (topic and e.meaning.topic is topic))


def _on_local_ranks(events: Sequence[Event]) -> list[str]:
    local_ranks = {event.process.local_rank for event in events if event.process.local_rank is not None}
    if not local_ranks or any(event.rank is not None for event in events):
        return []
    return [
        f"If the job ran on one host, that is {text.ranks(local_ranks)}. "
        "The log does not show whether it did."
    ]

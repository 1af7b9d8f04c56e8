"""The parts of a verdict that several rules share."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Iterable, Sequence

from hangless.diagnosis import _text as text
from hangless.importers import _calls as calls
from hangless.importers._result import Certainty, Conclusion
from hangless.importers.logs._events import Event, Role
from hangless.importers.logs._timeline import Timeline, shows_a_wait
from hangless.record._verdict import Area, Cause, Verdict

_MAX_HOSTS = 4
_MAX_OTHER_REPORTS = 3
_MAX_QUOTES_OF_ONE_KIND = 2
_ADVICE_WIDTH = 100


def verdict(
    cause: Cause,
    culprits: Iterable[int],
    certainty: Certainty,
    headline: str,
    *blocks: Sequence[str],
    evidence: Iterable[Event],
    area: Area | None = None,
    hosts: Iterable[str] = (),
    assumptions: Iterable[str] = (),
) -> Conclusion:
    """A conclusion that quotes its evidence. With an assumption, it is at best possible."""
    assumed = tuple(filter(None, dict.fromkeys(assumptions)))
    if assumed and certainty is not Certainty.UNKNOWN:
        certainty = Certainty.POSSIBLE
    return Conclusion(
        Verdict(cause, tuple(sorted(set(culprits))), text.compose(headline, *blocks)),
        certainty,
        area=area,
        hosts=tuple(hosts),
        quotes=tuple(event.place.quote for event in evidence),
        assumptions=assumed,
    )


def some(events: Iterable[Event]) -> list[Event]:
    """The events to quote: the first few of each kind, from different lines."""
    kinds: dict[object, dict[object, Event]] = {}
    for event in events:
        kinds.setdefault((event.role, event.what), {}).setdefault((event.rank, event.process.host), event)
    chosen = [event for kind in kinds.values() for event in list(kind.values())[:_MAX_QUOTES_OF_ONE_KIND]]
    return list(
        {(event.file, event.place.quote.line, event.place.quote.text): event for event in chosen}.values()
    )


def one_wait(timeline: Timeline) -> list[Event]:
    """The first event that shows a wait, if there is one."""
    return [event for event in timeline.events if shows_a_wait(event)][:1]


def ranks(timeline: Timeline, numbers: Collection[int]) -> str:
    """As in "ranks 0-1, 3", or "all 4 ranks" if the job is known to have no more."""
    roster = timeline.roster
    is_whole_job = roster.is_size_known and len(set(numbers)) == roster.size > 1
    return f"all {roster.size} ranks" if is_whole_job else text.ranks(numbers)


def host_list(hosts: Sequence[str]) -> str:
    more = f" and {len(hosts) - _MAX_HOSTS} more" if len(hosts) > _MAX_HOSTS else ""
    return ", ".join(text.clean(host, 64) for host in hosts[:_MAX_HOSTS]) + more


def subject(timeline: Timeline, events: Sequence[Event]) -> str:
    """Who the events are about, as in "rank 3 on node2". Without a global rank, it says what is known."""
    known = {event.rank for event in events if event.rank is not None}
    local_ranks = {event.process.local_rank for event in events if event.process.local_rank is not None}
    tasks = {event.process.task for event in events if event.process.task is not None}
    if known:
        who = ranks(timeline, known)
    elif local_ranks:
        who = f"local {text.ranks(local_ranks)}"
    elif tasks:
        who = f"a process of {'task' if len(tasks) == 1 else 'each of tasks'} {text.ranges(tasks)}"
    else:
        who = "a process"
    hosts = timeline.hosts_of(events)
    is_every_host_known = all(timeline.hosts_of([event]) for event in events)
    return f"{who} on {host_list(hosts)}" if hosts and is_every_host_known else who


def statement(timeline: Timeline, events: Sequence[Event], what: str) -> str:
    """The subject of the events, followed by what happened to it."""
    if len({event.rank for event in events}) > 1 and not what.startswith("raised "):
        what = re.sub(r"^was ", "were ", what).replace(" its ", " their ")
    return f"{subject(timeline, events)} {what}"


def waits(timeline: Timeline) -> list[str]:
    """A paragraph on the processes that only waited, with each one's first failure and its line."""
    rows = []
    for rank in sorted(timeline.waiting):
        own = timeline.by_rank[rank]
        first = min(
            filter(shows_a_wait, own), key=lambda event: (event.role is Role.PROGRESS, not event.detail)
        )
        site = calls.site_of(next((event.frames for event in own if event.frames), ()))
        rows.append((rank, (text.clean(first.what, 120), text.line(site) if site else "")))
    unnamed = list(dict.fromkeys(f"A process {event.what}." for event in timeline.ownerless_waits))
    lines = [*text.table(rows), *unnamed[:_MAX_OTHER_REPORTS]]
    return ["Failed calls:", *lines] if lines else []


def other_reports(timeline: Timeline, used: Iterable[Event]) -> list[str]:
    """A paragraph on the faults that the verdict does not rest on."""
    said = {event.what for event in used}
    others: dict[str, list[Event]] = {}
    for event in timeline.with_role(Role.FAULT, Role.NETWORK, Role.JOB_FAULT, Role.STOP):
        is_survivable = event.may_be_caught and not event.frames and not event.meaning.is_specific
        if (
            event.what not in said
            and not is_survivable
            and (event.role is not Role.STOP or event is timeline.stop)
        ):
            others.setdefault(event.what, []).append(event)
    lines = [
        what if events[0].role in (Role.JOB_FAULT, Role.STOP) else statement(timeline, events, what)
        for what, events in list(others.items())[:_MAX_OTHER_REPORTS]
    ]
    return ["Also in the log:", *(f"- {line}" for line in lines)] if lines else []


def advice(sentences: str) -> list[str]:
    return textwrap.wrap(sentences, _ADVICE_WIDTH, break_on_hyphens=False)

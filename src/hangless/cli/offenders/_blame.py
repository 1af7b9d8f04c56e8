"""Decides which verdicts count against which hosts. It does no I/O.

docs/reference/offenders.md gives the rules. Where the evidence leaves a doubt, the host gets the benefit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from enum import Enum, auto

from msgspec import Struct, field

from hangless.cli.offenders._names import short_name
from hangless.record._events import Device, Event, EventKind
from hangless.record._verdict import Area, Cause

# A bad host can cause these, but so can the user's own memory leak.
_UNEXPLAINED_CAUSES = (Cause.DIED, Cause.FROZEN, Cause.UNREACHABLE)


class Charge(Struct, frozen=True, gc=False):
    """What is kept of a verdict: all that the counting needs, with short host names."""

    time: datetime
    id: str
    job: str
    written_on: str
    cause: Cause | None
    points_to: Area | None
    hosts: tuple[str, ...]
    devices: tuple[Device, ...]
    summary: str
    scheduler_job_id: str | None


Fault = list[Charge]
"""The verdicts against one host in one start of a job, the first one first."""


class AgainstNoHost(Struct):
    """How many verdicts count against no host, by what they point to."""

    code: int = 0
    setup: int = 0
    other: int = 0


class Blame(Struct):
    """Each host's faults, oldest first."""

    hardware: dict[str, list[Fault]] = {}
    unexplained: dict[str, list[Fault]] = {}
    against_no_host: AgainstNoHost = field(default_factory=AgainstNoHost)


class _Weight(Enum):
    """How a verdict counts against the hosts that it names."""

    HARDWARE = auto()
    UNEXPLAINED = auto()
    NONE = auto()


def assign_blame(events: Iterable[Event], since: float) -> Blame:
    """The faults that began at the timestamp `since` or later. Earlier verdicts still serve as evidence."""
    charges = _distinct_verdicts(events)
    evidence = _Evidence(charges)
    blame = Blame()
    faults: dict[_Weight, dict[tuple[str, str], Fault]] = {_Weight.HARDWARE: {}, _Weight.UNEXPLAINED: {}}
    for charge in charges:
        weight = evidence.weigh(charge)
        hosts = evidence.hosts_to_blame(charge, weight)
        for host in hosts:
            faults[weight].setdefault((host, charge.job or charge.id), []).append(charge)
        if not hosts and charge.time.timestamp() >= since:
            _count(blame.against_no_host, charge.points_to)

    for key in faults[_Weight.HARDWARE]:
        faults[_Weight.UNEXPLAINED].pop(key, None)
    for weight, by_host in ((_Weight.HARDWARE, blame.hardware), (_Weight.UNEXPLAINED, blame.unexplained)):
        for (host, _), fault in faults[weight].items():
            if fault[0].time.timestamp() >= since:
                by_host.setdefault(host, []).append(fault)
    return blame


def _count(counts: AgainstNoHost, area: Area | None) -> None:
    if area is Area.CODE:
        counts.code += 1
    elif area is Area.SETUP:
        counts.setup += 1
    else:
        counts.other += 1


def _distinct_verdicts(events: Iterable[Event]) -> list[Charge]:
    """Each verdict once, in an order of time that does not depend on the order of the files."""
    by_id = {event.id: _charge(event) for event in events if event.kind is EventKind.VERDICT}
    return sorted(by_id.values(), key=lambda charge: (charge.time, charge.id))


def _charge(event: Event) -> Charge:
    may_be_shown = event.points_to in (Area.HARDWARE, None)
    return Charge(
        time=event.time,
        id=event.id,
        job=event.job,
        written_on=short_name(event.written_on),
        cause=event.cause,
        points_to=event.points_to,
        hosts=tuple(dict.fromkeys(short_name(host) for host in event.hosts if host)),
        devices=event.devices if may_be_shown else (),
        summary=event.summary if may_be_shown else "",
        scheduler_job_id=event.scheduler_job_id,
    )


class _Evidence:
    """What the other verdicts on the same start of a job say about a verdict."""

    def __init__(self, charges: Iterable[Charge]) -> None:
        # Both are by job and host.
        self._lost_to: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._explained: set[tuple[str, str]] = set()
        for charge in charges:
            for host in charge.hosts if charge.job else ():
                if charge.points_to in (Area.CODE, Area.SETUP):
                    self._explained.add((charge.job, host))
                elif charge.points_to is Area.HARDWARE and charge.cause is Cause.UNREACHABLE:
                    self._lost_to[charge.job, host].add(charge.written_on)

    def weigh(self, charge: Charge) -> _Weight:
        if charge.points_to is Area.HARDWARE:
            is_disputed = charge.cause is Cause.UNREACHABLE and self._is_blamed_back(charge)
            return _Weight.UNEXPLAINED if is_disputed else _Weight.HARDWARE
        if charge.points_to or charge.cause not in _UNEXPLAINED_CAUSES:
            return _Weight.NONE
        if charge.cause is Cause.UNREACHABLE and self._may_be_from_the_cut_off_side(charge):
            return _Weight.NONE
        return _Weight.UNEXPLAINED

    def hosts_to_blame(self, charge: Charge, weight: _Weight) -> list[str]:
        """The hosts that the verdict counts against. A fault that another verdict explains is left out."""
        if weight is _Weight.UNEXPLAINED:
            return [host for host in charge.hosts if (charge.job, host) not in self._explained]
        return list(charge.hosts) if weight is _Weight.HARDWARE else []

    def _accusers(self, charge: Charge) -> set[str]:
        """The hosts that call the writer of this verdict unreachable, and point to the hardware."""
        return self._lost_to.get((charge.job, charge.written_on), set())

    def _is_blamed_back(self, charge: Charge) -> bool:
        """Whether a host that it names blames the writer's hardware in turn, as when two sides are equal."""
        return not self._accusers(charge).isdisjoint(charge.hosts)

    def _may_be_from_the_cut_off_side(self, charge: Charge) -> bool:
        # To a host that has lost its network, all others are gone. Their verdict may not have been read,
        # so this cannot wait for it: one bad cable would put a whole job's hosts on the list.
        return len(charge.hosts) > 1 or bool(self._accusers(charge))

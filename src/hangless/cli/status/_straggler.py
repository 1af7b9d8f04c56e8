"""Which rank keeps arriving last at collectives, and what that costs the others."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct

from hangless.diagnosis.model._job_index import JobIndex
from hangless.record._snapshot import Kind, Operation

FEWEST_CALLS = 8
_NOTICEABLE = 1e-3
_HICCUPS = 2  # A rank's longest delays, such as its start or a checkpoint, do not make it a straggler.
_LEAST_SHARE = 0.05
_CHANCE = 0.01


class Straggler(Struct):
    rank: int
    late_calls: int
    """Collectives that waited for it, or for a rank that it had held up just before."""
    calls: int
    """Those, and the other collectives that it took part in."""
    cost_seconds: float
    """The mean, over the ranks that it held up, of the time that they waited."""
    ranks_held_up: int
    window_seconds: float


class _Delay(NamedTuple):
    at: float
    blamed: int
    seconds: float


@dataclass
class _Account:
    leads: list[float] = field(default_factory=list)
    """For each call that it was late for: how long the median rank waited."""
    calls: int = 0
    cost: float = 0.0
    held_up: set[int] = field(default_factory=set)

    @property
    def usual_leads(self) -> list[float]:
        return sorted(self.leads)[:-_HICCUPS]


def _whole_calls(job: JobIndex) -> Iterator[list[tuple[int, Operation]]]:
    """The collectives of which every member has a record, each in order of arrival."""
    for key, view in job.groups.items():
        for calls in job.calls[key].values():
            if len(calls) == len(view.members) > 1 and next(iter(calls.values())).kind is not Kind.CREATE:
                yield sorted(calls.items(), key=lambda pair: pair[1].issued_at)


class _Tally:
    def __init__(self, clock_error: float) -> None:
        self.accounts: dict[int, _Account] = defaultdict(_Account)
        self._noticeable = _NOTICEABLE + clock_error
        self._delays: dict[int, list[_Delay]] = defaultdict(list)
        self._met_at: dict[str, float] = {}

    def add(self, arrivals: list[tuple[int, Operation]]) -> None:
        """In order of their last arrivals."""
        (last, late), (median, typical) = arrivals[-1], arrivals[(len(arrivals) - 2) // 2]
        at, since = late.issued_at, self._met_at.get(late.group, -math.inf)
        self._met_at[late.group] = at
        for rank, _ in arrivals:
            self.accounts[rank].calls += 1
        if (lead := self._waited(median, typical, at)) < self._noticeable:
            return
        blamed = self._origin(last, median, since, lead)
        account = self.accounts[blamed]
        account.leads.append(lead)
        account.calls += all(rank != blamed for rank, _ in arrivals)
        for rank, call in arrivals[:-1]:
            if rank != blamed and (seconds := self._waited(rank, call, at)) > 0:
                self._delays[rank].append(_Delay(at, blamed, seconds))
                account.cost += seconds
                account.held_up.add(rank)

    def _waited(self, rank: int, call: Operation, until: float) -> float:
        """Asynchronous calls wait side by side, and that time counts once."""
        delays = self._delays[rank]
        return min(until, call.finished_at or until) - max(call.issued_at, delays[-1].at if delays else 0.0)

    def _origin(self, last: int, median: int, since: float, lead: float) -> int:
        """A rank that is late because it waited in another group passes the blame on."""
        excess: dict[int, float] = defaultdict(float)
        for rank, sign in ((last, 1), (median, -1)):
            for delay in takewhile(lambda delay: delay.at > since, reversed(self._delays[rank])):
                excess[delay.blamed] += sign * delay.seconds
        blamed = max(excess, key=excess.__getitem__, default=last)
        return blamed if excess[blamed] > lead / 2 else last


def find_straggler(job: JobIndex, clock_error: float = 0.0) -> tuple[Straggler | None, int]:
    """The rank that stands out, if one does, and how many collectives could be compared."""
    calls = sorted(_whole_calls(job), key=lambda arrivals: arrivals[-1][1].issued_at)
    if len(calls) < FEWEST_CALLS:
        return None, len(calls)
    tally = _Tally(clock_error)
    for arrivals in calls:
        tally.add(arrivals)
    totals = {rank: sum(account.usual_leads) for rank, account in tally.accounts.items()}
    rank, second, *_ = sorted(totals, key=totals.__getitem__, reverse=True)
    account = tally.accounts[rank]
    window = calls[-1][-1][1].issued_at - min(arrivals[0][1].issued_at for arrivals in calls)
    if totals[rank] <= max(2 * totals[second], _LEAST_SHARE * window) or _may_be_chance(account, tally):
        return None, len(calls)
    cost = account.cost / len(account.held_up)
    return Straggler(rank, len(account.leads), account.calls, cost, len(account.held_up), window), len(calls)


def _may_be_chance(account: _Account, tally: _Tally) -> bool:
    """Whether some rank might have that share of the long delays if all were alike (Chernoff's bound)."""
    long = sum(account.usual_leads) / len(account.usual_leads) / 2
    own = sum(lead >= long for lead in account.leads)
    total = sum(lead >= long for other in tally.accounts.values() for lead in other.leads)
    share, fair = own / total, 1 / len(tally.accounts)
    if share <= fair:
        return True
    surprise = own * math.log(share / fair)
    if own < total:
        surprise += (total - own) * math.log((1 - share) / (1 - fair))
    return surprise < math.log(len(tally.accounts) / _CHANCE)

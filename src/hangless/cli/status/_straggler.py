"""Finds the straggler: the rank that keeps arriving last at collectives, and what that costs the others.

A collective's *delay* is how long its median rank waited for the last one. Each delay is blamed on one rank.
A rank is named only if its delays add up to over twice those of any other, to a fair part of the time, and to
more than chance explains.
"""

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

# With fewer collectives to compare, no rank is named.
MIN_CALLS = 8
# Shorter delays, in seconds, are ignored as noise.
_MIN_DELAY = 1e-3
# This many of a rank's longest delays are set aside, since its start or a checkpoint makes no straggler.
_IGNORED_DELAYS = 2
# The part of the observed time that a straggler's delays must exceed.
_MIN_SHARE = 0.05
# No rank is named if a job of equal ranks could look like this with a higher probability.
_MAX_CHANCE = 0.01


class Straggler(Struct):
    """The rank that holds the others up. It is part of `status --json`."""

    rank: int
    late_calls: int
    """Collectives that waited for it, or for a rank that it had held up just before."""
    calls: int
    """Those, and the other collectives that it took part in."""
    cost_seconds: float
    """The mean, over the ranks that it held up, of the time that they waited."""
    ranks_held_up: int
    window_seconds: float
    """The time that the compared collectives span."""


class _Wait(NamedTuple):
    """A rank waited for this many seconds, until `at`, because of the rank `blamed`."""

    at: float
    blamed: int
    seconds: float


@dataclass
class _Lateness:
    """The delays that are blamed on one rank, and the total time that the ranks it held up waited."""

    delays: list[float] = field(default_factory=list)
    """The delay of each collective that it was late for."""
    calls: int = 0
    cost: float = 0.0
    held_up: set[int] = field(default_factory=set)

    @property
    def usual_delays(self) -> list[float]:
        """Its delays without the longest ones."""
        return sorted(self.delays)[:-_IGNORED_DELAYS]


def _complete_collectives(job: JobIndex) -> Iterator[list[tuple[int, Operation]]]:
    """The collectives of which every member has a record, each as (rank, call) in order of arrival."""
    for key, view in job.groups.items():
        for calls in job.calls[key].values():
            has_all_members = len(calls) == len(view.members)
            if has_all_members and len(calls) > 1 and next(iter(calls.values())).kind is not Kind.CREATE:
                yield sorted(calls.items(), key=lambda pair: pair[1].issued_at)


class _DelayCounter:
    """Goes through the collectives in time order, and blames each one's delay on a rank."""

    def __init__(self, clock_error: float) -> None:
        self.by_rank: dict[int, _Lateness] = defaultdict(_Lateness)
        self._min_delay = _MIN_DELAY + clock_error
        self._waits: dict[int, list[_Wait]] = defaultdict(list)
        self._last_arrival_at: dict[str, float] = {}

    def add(self, arrivals: list[tuple[int, Operation]]) -> None:
        """Count one collective. The caller adds them in the order of their last arrivals."""
        last, last_call = arrivals[-1]
        median, median_call = arrivals[(len(arrivals) - 2) // 2]  # The median of all but the last.
        at = last_call.issued_at
        since = self._last_arrival_at.get(last_call.group, -math.inf)
        self._last_arrival_at[last_call.group] = at
        for rank, _ in arrivals:
            self.by_rank[rank].calls += 1
        late_by = self._waited(median, median_call, at)
        if late_by < self._min_delay:
            return
        blamed = self._rank_to_blame(last, median, since, late_by)
        lateness = self.by_rank[blamed]
        lateness.delays.append(late_by)
        if all(rank != blamed for rank, _ in arrivals):  # It is no member, so this call is not counted yet.
            lateness.calls += 1
        for rank, call in arrivals[:-1]:
            seconds = self._waited(rank, call, at)
            if rank != blamed and seconds > 0:
                self._waits[rank].append(_Wait(at, blamed, seconds))
                lateness.cost += seconds
                lateness.held_up.add(rank)

    def _waited(self, rank: int, call: Operation, until: float) -> float:
        """How long the rank waited in this call. Time that overlaps its previous wait counts only once."""
        waits = self._waits[rank]
        start = max(call.issued_at, waits[-1].at if waits else 0.0)
        end = min(until, call.finished_at or until)
        return end - start

    def _rank_to_blame(self, last: int, median: int, since: float, late_by: float) -> int:
        """The rank that arrived last, unless it was late because it had waited in another group.

        Only waits after `since`, this group's previous collective, count, and only as far as they exceed
        those of the median rank. Whoever caused over half of the delay in that way gets the blame.
        """
        excess: dict[int, float] = defaultdict(float)
        for rank, sign in ((last, 1), (median, -1)):
            for wait in takewhile(lambda wait: wait.at > since, reversed(self._waits[rank])):
                excess[wait.blamed] += sign * wait.seconds
        blamed = max(excess, key=excess.__getitem__, default=last)
        return blamed if excess[blamed] > late_by / 2 else last


def find_straggler(job: JobIndex, clock_error: float = 0.0) -> tuple[Straggler | None, int]:
    """Return the rank that stands out, if one does, and how many collectives could be compared.

    Delays within `clock_error`, the uncertainty between the clocks of the hosts, are ignored.
    """
    calls = sorted(_complete_collectives(job), key=lambda arrivals: arrivals[-1][1].issued_at)
    if len(calls) < MIN_CALLS:
        return None, len(calls)
    counter = _DelayCounter(clock_error)
    for arrivals in calls:
        counter.add(arrivals)
    totals = {rank: sum(lateness.usual_delays) for rank, lateness in counter.by_rank.items()}
    rank, second, *_ = sorted(totals, key=totals.__getitem__, reverse=True)
    lateness = counter.by_rank[rank]
    _, last_call = calls[-1][-1]
    window = last_call.issued_at - min(first_call.issued_at for (_, first_call), *_ in calls)
    stands_out = totals[rank] > max(2 * totals[second], _MIN_SHARE * window)
    if not stands_out or _may_be_chance(lateness, counter):
        return None, len(calls)
    cost = lateness.cost / len(lateness.held_up)
    straggler = Straggler(rank, len(lateness.delays), lateness.calls, cost, len(lateness.held_up), window)
    return straggler, len(calls)


def _may_be_chance(lateness: _Lateness, counter: _DelayCounter) -> bool:
    """Whether some rank might have this share of the long delays even if all ranks were alike.

    By Chernoff's bound, one given rank does so with a probability of at most exp(-surprise).
    """
    long = sum(lateness.usual_delays) / len(lateness.usual_delays) / 2
    own = sum(late_by >= long for late_by in lateness.delays)
    total = sum(late_by >= long for other in counter.by_rank.values() for late_by in other.delays)
    share = own / total
    fair = 1 / len(counter.by_rank)
    if share <= fair:
        return True
    surprise = own * math.log(share / fair)
    if own < total:
        surprise += (total - own) * math.log((1 - share) / (1 - fair))
    return surprise < math.log(len(counter.by_rank) / _MAX_CHANCE)

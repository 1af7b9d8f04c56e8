"""What the hub does with a snapshot of all hosts: it has it judged, and sends each host its orders."""

from __future__ import annotations

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import JobInfo
from hangless.monitor.cluster._gather import Round
from hangless.monitor.cluster._stack_prefetch import WIDE, next_timeout
from hangless.monitor.local._digests import DigestTable
from hangless.monitor.local._observer import finished_groups
from hangless.monitor.local._stack_collector import FRESH_FOR, timeout_is_near
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import MAX_HISTORY, Digests, GroupFailure
from hangless.monitor.net._rank_ranges import Runs, to_runs
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._post_mortem import run_post_mortem
from hangless.record._snapshot import JobSnapshot, Kind, State
from hangless.record._verdict import Verdict

_MOST_PASSED_THROUGH = 32768  # Views, over all ranks.
_MOST_TOLD_TO_ALL = 3  # Of verdicts that come at once, a host otherwise hears only its own.
_FEW_OBJECTS = 50_000


def collect_garbage_less_often(world_size: int) -> None:
    """At the usual rate, the collector would walk a large snapshot again and again while it is being made."""
    gc.set_threshold(max(gc.get_threshold()[0], 256 * world_size))


@dataclass
class _Draft:
    rulings: list[GroupFailure] = field(default_factory=list)
    inspect: list[int] = field(default_factory=list)
    logs: list[tuple[int, str]] = field(default_factory=list)
    forget: set[str] = field(default_factory=set)


class Coordinator:
    def __init__(self, job: JobInfo, roster: HostTable, call: Callable[[Host, wire.Call], None]) -> None:
        self.judge = Diagnoser(job, self, self._has_stacks, roster.here.name)
        self.history = 0
        self.names: frozenset[str] = frozenset()
        """These two are what the next round is to ask for."""
        self.wants_more = self.awaits_stacks = False
        self._roster, self._call, self._world_size = roster, call, job.world_size
        self._drafts: dict[str, _Draft] = defaultdict(_Draft)
        self._dead: Runs = ()
        self._tally = DigestTable()
        self._announced: set[Verdict] = set()
        self._inspected: dict[int, tuple[int, float]] = {}
        self._round = Round(0, 0, frozenset(), 0.0, 0.0)

    def compare(self, digests: Digests, disputed: Collection[str] = ()) -> bool:
        """Returns whether there is a new disagreement to look into."""
        keys = self._tally.add(digests).union(disputed).difference(self.judge.decided)
        is_new = not keys <= self.names
        self.judge.suspicions.add(keys)
        self.names |= keys
        return is_new

    def consider(self, round: Round, job: JobSnapshot) -> None:
        self._round, self.awaits_stacks = round, False
        self._inspected.update(dict.fromkeys(round.inspected, (round.number, round.began_at)))
        self.names = self._disputed_names(job) | self.judge.suspicions.groups
        history = MAX_HISTORY // self._world_size
        has_names = self.names <= round.names
        is_judged = self.judge.diagnose(job, in_full=has_names and round.history == history)
        self.history = 0 if is_judged else history
        self.wants_more = not is_judged or not has_names
        if finished := finished_groups(job.ranks):
            self._tally.forget(finished)
            for rank in job.ranks:
                keys = finished.intersection(view.key for view in rank.groups)
                self._drafts[self._host_of(rank.rank)].forget.update(keys)
        seconds = next_timeout(job) if self._world_size >= WIDE else None
        self._send_orders(timeout_is_near(job), None if seconds is None else job.now + seconds)

    def catch_up(self) -> None:
        """What can wait until the orders are out."""
        self.judge.catch_up()
        if self._drafts:
            self._send_orders()
        # So that the collector's turn does not come between news and their verdict.
        is_idle = not (self.wants_more or self.awaits_stacks)
        if is_idle and gc.get_count()[0] > max(gc.get_threshold()[0] // 4, _FEW_OBJECTS):
            gc.collect()

    def _disputed_names(self, job: JobSnapshot) -> frozenset[str]:
        """Numbered groups on whose members the ranks may disagree. The earliest matter most."""
        keys: dict[str, str] = {}
        names, creating = set(), set()
        for rank in job.ranks:
            for view in rank.groups:
                if keys.setdefault(view.name, view.key) != view.key and not view.left:
                    names.add(view.name)
            for call in rank.operations:
                if call.kind is Kind.CREATE and call.state is State.PENDING:
                    creating.add(call.group)
        names.update(name for name, key in keys.items() if key in creating)
        ordered = sorted(filter(str.isdecimal, names), key=lambda name: (len(name), name))
        return frozenset(ordered[: max(2, _MOST_PASSED_THROUGH // self._world_size)])

    def _host_of(self, rank: int) -> str:
        return self._roster.host_of.get(rank) or self._round.strays.get(rank) or self._roster.here.id

    def _has_stacks(self, ranks: Collection[int]) -> bool:
        round, is_ready = self._round, True
        for rank in ranks:
            host = self._roster.host_of.get(rank) or round.strays.get(rank)
            number, at = self._inspected.get(rank, (-1, -math.inf))
            # However long rounds take, stacks must last for the one that adds the history.
            is_fresh = round.began_at < at + FRESH_FOR or (self.wants_more and number == round.number - 1)
            if host in round.answered and host not in self._roster.finals and not is_fresh:
                self._drafts[host].inspect.append(rank)
                self.awaits_stacks, is_ready = True, False
        return is_ready

    # The judge's audience.

    def spread_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None:
        self._dead = to_runs(dead)

    def deliver(self, job: JobSnapshot, rulings: Sequence[GroupFailure]) -> None:
        """A host gets the part that concerns it, until its snapshots show that it has, and all news."""
        untold: dict[str, set[str]] = defaultdict(set)
        for rank in job.ranks:
            keys = untold[self._host_of(rank.rank)]
            if not rank.death:
                keys.update([view.key for view in rank.groups if not view.left and not view.verdict])
        by_key = {key: place for place, ruling in enumerate(rulings) for key in ruling.completed}
        news = [place for place, ruling in enumerate(rulings) if ruling.verdict not in self._announced]
        del news[_MOST_TOLD_TO_ALL:]
        self._announced.update(ruling.verdict for ruling in rulings)
        waiting: dict[tuple[int, str], list[int]] = defaultdict(list)
        for place, ruling in enumerate(rulings):
            for waiter in ruling.waiting[1:]:
                waiting[place, self._host_of(waiter)].append(waiter)
        for host, keys in untold.items():
            parts: dict[int, dict[str, int]] = {place: {} for place in news}
            for key in keys & by_key.keys():
                parts.setdefault(by_key[key], {})[key] = rulings[by_key[key]].completed[key]
            for place, completed in parts.items():
                ranks = (*rulings[place].waiting[:1], *waiting.get((place, host), ()))
                self._drafts[host].rulings.append(replace(rulings[place], completed=completed, waiting=ranks))

    def log(self, rank: int, text: str) -> None:
        self._drafts[self._host_of(rank)].logs.append((rank, text))

    def _send_orders(self, is_near_timeout: bool = False, timeout_at: float | None = None) -> None:
        for host in {*self._round.answered, *self._roster.finals}:
            draft = self._drafts.get(host) or _Draft()
            rulings, inspect, logs = tuple(draft.rulings), tuple(draft.inspect), tuple(draft.logs)
            orders = wire.Commands(
                self._dead, rulings, inspect, logs, frozenset(draft.forget), is_near_timeout, timeout_at
            )
            if orders != wire.Commands():
                self._call(self._roster.hosts[host], orders)
        self._drafts.clear()
        self._dead = ()

    def conclude(self, job: JobSnapshot) -> wire.JobEnded:
        """Covers the failure that nobody waited for, because the launchers killed the others first."""
        if self.judge.decided or any(view.verdict and not view.left for r in job.ranks for view in r.groups):
            return wire.JobEnded(failed=True)
        failed, verdict = run_post_mortem(job, self.judge, spans_hosts=True)
        return wire.JobEnded(failed, verdict.message if verdict else "")

"""The side of a monitor that answers: it tells callers of its ranks, and carries out a hub's orders."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._stack_prefetch import WIDE, StackPrefetch
from hangless.monitor.local._digests import DigestComparer, changes, without_checkpoints
from hangless.monitor.local._observer import Observer
from hangless.monitor.local._stack_collector import StackCollector
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import MAX_HISTORY, Digests, Urgency
from hangless.monitor.net._packing import Packer
from hangless.monitor.net._rank_ranges import from_runs, to_runs
from hangless.monitor.net._timing import Timing
from hangless.monitor.verdicts._notifier import Notifier
from hangless.record._snapshot import RankSnapshot, State

_STALLED_AFTER = 0.5  # Shorter waits are ordinary, and cost no message.
_READ_EVERY = 0.1
_FORESEEN_STACKS_LAST = 3.0


@dataclass
class _Caller:
    heard_at: float
    offset: Offset | None = None
    news: Urgency = Urgency.NONE
    """What has happened since its last sample."""
    has_last_sample: bool = False
    digests: Digests = field(default_factory=dict)


def _gravest(rank: RankSnapshot) -> tuple[Hashable, ...]:
    views = (view for view in rank.groups if view.abort or view.left or view.verdict)
    return (
        bool(rank.death),
        bool(rank.left),
        rank.signal,
        tuple((view.key, bool(view.abort), bool(view.left), bool(view.verdict)) for view in views),
        tuple((c.id, bool(c.error), bool(c.arguments)) for c in rank.operations if c.mismatch or c.error),
    )


class Agent:
    def __init__(
        self,
        roster: HostTable,
        pace: Timing,
        observer: Observer,
        inspector: StackCollector,
        herald: Notifier,
        answer: Callable[[bytes, wire.Answer], None],
    ) -> None:
        self.is_over = False
        self._roster, self._pace, self._answer = roster, pace, answer
        self._observer, self._inspector, self._herald = observer, inspector, herald
        self._packer, self._comparer = Packer(), DigestComparer(observer)
        self._foresight = StackPrefetch() if observer.job.world_size >= WIDE else None
        self._callers: dict[bytes, _Caller] = {}
        self._inspecting: set[int] = set()
        self._inspected: set[int] = set()
        self._grave: list[Hashable] = []
        self._groups = 0
        self._is_unread, self._read_at = True, -_READ_EVERY

    @property
    def is_busy(self) -> bool:
        return self._is_unread or bool(self._inspecting)

    def watch(self, *, stirred: bool, is_over: bool) -> None:
        """`stirred`: a rank has come or gone. Otherwise the ledgers' headers say whether to read on."""
        self.is_over, now = is_over, self._pace.now()
        self._callers = {r: c for r, c in self._callers.items() if now - c.heard_at < self._pace.lapse}
        self._is_unread |= self._observer.read_headers() or self._observer.must_poll
        if stirred or (self._is_unread and now >= self._read_at + _READ_EVERY):
            self._is_unread, self._read_at = False, now
            self.report(self._read())
        self._dispute(self._comparer.compare())
        if self._foresight and self._pace.clock() >= self._foresight.due_at:
            self._inspector.ready(self._foresight.suspects(self._observer.snapshot().ranks))
        if ready := {rank for rank in self._inspecting if self._inspector.ready([rank])}:
            self._inspecting -= ready
            self._inspected |= ready
            if not self._inspecting:
                self.report(Urgency.HIGH)
        for route, caller in self._callers.items():
            # At once, since whatever ran the ranks may end this process next.
            if is_over and caller.offset and not caller.has_last_sample:
                self._answer(route, self._sample(None, caller.offset, 0, frozenset()))
            caller.has_last_sample = is_over and caller.offset is not None

    def _read(self) -> Urgency:
        self._observer.discover()
        ranks = self._observer.snapshot().ranks
        if self._foresight:
            self._inspector.list_threads(self._foresight.newly_blocked(ranks))
        before = self._grave, self._groups
        self._grave = [grave for rank in ranks if any(grave := _gravest(rank))]
        self._groups = sum(len(rank.groups) for rank in ranks)
        if self._grave != before[0]:
            return Urgency.HIGH
        calls = (call for rank in ranks if not rank.death for call in rank.operations)
        is_stalled = any(call.state is State.PENDING and call.waited >= _STALLED_AFTER for call in calls)
        return Urgency.SOME if is_stalled or self._groups > before[1] else Urgency.NONE

    def report(self, urgency: Urgency) -> None:
        """Callers hear of news once, until they have asked what it is."""
        for route, caller in self._callers.items():
            if urgency > caller.news:
                caller.news = urgency
                self._answer(route, wire.News(urgency))

    def _dispute(self, keys: set[str]) -> None:
        for route in self._callers if keys else ():
            self._answer(route, wire.News(Urgency.HIGH, frozenset(keys)))

    def shared_digests(self) -> Digests:
        """Read now, so that all hosts tell of about the same moment."""
        self._dispute(self._comparer.compare(unless_within=0.0))
        furthest = self._comparer.furthest
        spanning = self._observer.spanning(furthest)
        return {key: digests for key, digests in furthest.items() if key in spanning}

    def on_beat(self, route: bytes, beat: wire.Heartbeat, hub: Host | None) -> None:
        roster, caller = self._roster, self._callers.get(route)
        if caller is None:  # What was sent on an earlier connection may be lost.
            news = Urgency.HIGH if self._grave else Urgency.SOME
            caller = self._callers[route] = _Caller(0.0, news=news)
        caller.heard_at, caller.offset = self._pace.now(), beat.offset
        lore = None if beat.offset else roster.lore()
        kept = to_runs(sorted(rank for host in roster.finals for rank in roster.hosts[host].ranks))
        before, caller.digests = caller.digests, self.shared_digests() if beat.is_hub else {}
        now, moved = self._pace.clock(), changes(before, caller.digests) or None
        echo = wire.HeartbeatReply(
            roster.here, beat.sent_at, now, caller.news, self.is_over, hub, lore, kept, moved
        )
        self._answer(route, echo)

    def on_ask(self, route: bytes, ask: wire.SnapshotRequest) -> None:
        caller = self._callers.setdefault(route, _Caller(self._pace.now()))
        caller.offset, caller.news, caller.has_last_sample = ask.offset, Urgency.NONE, self.is_over
        self._answer(route, self._sample(ask.round, ask.offset, ask.history, ask.names))

    def _sample(
        self, round: int | None, offset: Offset, history: int, names: frozenset[str]
    ) -> wire.SnapshotReply:
        if self._foresight:
            self._inspected |= self._inspector.ended_within(_FORESEEN_STACKS_LAST)
        self._observer.discover()
        history = MAX_HISTORY // self._observer.job.world_size if self.is_over else history
        ranks = (without_checkpoints(rank, history, names) for rank in self._observer.snapshot(history).ranks)
        packed = self._packer.pack((translate(rank, offset) for rank in ranks), names)
        inspected, self._inspected = tuple(self._inspected), set()
        return wire.SnapshotReply(round, self._pace.clock(), packed, self.is_over, inspected)

    def on_orders(self, route: bytes, orders: wire.Commands) -> None:
        job = self._observer.snapshot()
        self._herald.spread_deaths(job, from_runs(orders.dead))
        self._herald.deliver(job, orders.rulings)
        for rank, text in orders.logs:
            self._herald.log(rank, text)
        self._inspecting.update(rank for rank in orders.inspect if rank in self._observer.ranks)
        self._inspected.update(rank for rank in orders.inspect if rank not in self._observer.ranks)
        if orders.timeout_is_near:
            self._inspector.spy_ahead(job)
        offset = self._callers[route].offset if route in self._callers else None
        if self._foresight and offset and orders.timeout_at is not None:
            self._foresight.expect_timeout(orders.timeout_at - offset.most, job.ranks)
        if orders.forget:
            self._observer.forget_groups(set(orders.forget))
            self._packer.forget(orders.forget)

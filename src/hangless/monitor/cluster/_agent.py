"""The side of a monitor that answers calls: it reports on its ranks, and carries out commands.

The callers are the coordinator and, during a shrink, that shrink's arbiter.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor.cluster._stack_prefetch import MIN_WIDE_JOB_RANKS, StackPrefetch
from hangless.monitor.local._digests import DigestComparer, changed_digests, without_checkpoints
from hangless.monitor.local._observer import Observer, RankProcess
from hangless.monitor.local._stack_collector import StackCollector
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import MAX_HISTORY, Digests, Urgency
from hangless.monitor.net._packing import Packer
from hangless.monitor.net._rank_ranges import from_ranges, to_ranges
from hangless.monitor.net._timing import Timing
from hangless.monitor.verdicts._notifier import Notifier
from hangless.record._snapshot import RankSnapshot, State

# A call that has waited this long is news. Shorter waits are ordinary, and cost no message.
_STALL_TIMEOUT = 0.5
# Ledgers that keep changing are read no more often than this.
_READ_INTERVAL = 0.1
# Stacks that were collected in advance count as recent for this long: they must last until their round.
_MAX_PREFETCHED_STACK_AGE = 3.0
# A host is not over while a rank that has left is about to show its exit status, for this long at most.
_EXIT_STATUS_TIMEOUT = 4.0


@dataclass
class _Caller:
    """What the agent remembers about a monitor that calls it."""

    heard_at: float
    offset: Offset | None = None
    """From this host's clock to the caller's."""
    news: Urgency = Urgency.NONE
    """The most urgent thing that has happened since the caller last asked for snapshots."""
    has_final_snapshots: bool = False
    leavers: int = 0
    """How many of this host's ranks had left when it was last sent snapshots unasked."""
    digests: Digests = field(default_factory=dict)
    """The digests that it has been sent."""


def _urgent_facts(rank: RankSnapshot) -> tuple[Hashable, ...]:
    """The facts about a rank in which any change may need a verdict. All are false on a healthy rank."""
    groups = (group for group in rank.groups if group.abort or group.left or group.verdict)
    calls = (call for call in rank.operations if call.mismatch or call.error)
    return (
        bool(rank.death),
        bool(rank.left),
        rank.signal,
        rank.gpu_faults,
        tuple((group.key, bool(group.abort), bool(group.left), bool(group.verdict)) for group in groups),
        tuple((call.id, bool(call.error), bool(call.arguments)) for call in calls),
    )


def _awaits_exit_status(process: RankProcess) -> bool:
    left = process.ledger.left if process.ledger else None
    if left is None or not left.status_follows or process.death:
        return False
    return time.monotonic() < left.at + _EXIT_STATUS_TIMEOUT


class Agent:
    """Answers other monitors' calls about this host, and tells them when there is news."""

    def __init__(
        self,
        table: HostTable,
        timing: Timing,
        observer: Observer,
        stack_collector: StackCollector,
        notifier: Notifier,
        answer: Callable[[bytes, wire.Answer], None],
    ) -> None:
        self.is_over = False
        """All ranks of this host have left or died."""
        self._table = table
        self._timing = timing
        self._observer = observer
        self._stack_collector = stack_collector
        self._notifier = notifier
        self._answer = answer
        self._packer = Packer()
        self._comparer = DigestComparer(observer)
        self._prefetch = StackPrefetch() if observer.job.world_size >= MIN_WIDE_JOB_RANKS else None
        self._callers: dict[bytes, _Caller] = {}  # By route.
        # The ranks whose stacks are being collected, and those whose stacks the next reply announces.
        self._collecting: set[int] = set()
        self._collected: set[int] = set()
        # What the last reading of the ledgers found.
        self._urgent_facts: list[Hashable] = []
        self._group_count = 0
        self._has_unread_changes = True
        self._read_at = -_READ_INTERVAL

    @property
    def is_busy(self) -> bool:
        """Whether `poll` has work left, and should be called again soon."""
        return self._has_unread_changes or bool(self._collecting)

    def poll(self, *, ranks_changed: bool, is_over: bool, leavers: int = 0) -> None:
        """Looks at this host's ranks, and sends the callers any news.

        `leavers` is the number of the last rank that has left, if any still waits for a receipt.
        """
        self.is_over = is_over and not any(map(_awaits_exit_status, self._observer.ranks.values()))
        now = self._timing.now()
        self._callers = {
            route: caller
            for route, caller in self._callers.items()
            if now - caller.heard_at < self._timing.expiry_timeout
        }
        self._has_unread_changes |= self._observer.read_headers() or self._observer.must_poll
        if ranks_changed or (self._has_unread_changes and now >= self._read_at + _READ_INTERVAL):
            self._has_unread_changes = False
            self._read_at = now
            self.send_news(self._read_ledgers())
        self._send_disputes(self._comparer.compare())
        self._poll_stacks()
        self._send_last_snapshots(leavers)

    def _read_ledgers(self) -> Urgency:
        """Returns how urgently the callers should look at this host."""
        self._observer.discover()
        ranks = self._observer.snapshot().ranks
        if self._prefetch:
            self._stack_collector.ask_watchdogs(self._prefetch.newly_blocked(ranks))
        facts_before = self._urgent_facts
        group_count_before = self._group_count
        self._urgent_facts = [facts for facts in map(_urgent_facts, ranks) if any(facts)]
        self._group_count = sum(len(rank.groups) for rank in ranks)
        if self._urgent_facts != facts_before:
            return Urgency.HIGH
        calls = (call for rank in ranks if not rank.death for call in rank.operations)
        is_stalled = any(call.state is State.PENDING and call.waited >= _STALL_TIMEOUT for call in calls)
        return Urgency.SOME if is_stalled or self._group_count > group_count_before else Urgency.NONE

    def _poll_stacks(self) -> None:
        if self._prefetch and self._timing.clock() >= self._prefetch.due_at:
            self._stack_collector.collect(self._prefetch.take_suspects(self._observer.snapshot().ranks))
        if done := {rank for rank in self._collecting if self._stack_collector.collect([rank])}:
            self._collecting -= done
            self._collected |= done
            if not self._collecting:
                self.send_news(Urgency.HIGH)

    def _send_last_snapshots(self, leavers: int) -> None:
        """Sends them unasked as soon as a rank has left or ended, since this process may be killed next."""
        for route, caller in self._callers.items():
            is_due = leavers > caller.leavers or (self.is_over and not caller.has_final_snapshots)
            if is_due and caller.offset:
                caller.leavers = leavers
                reply = self._snapshot_reply(None, caller.offset, 0, frozenset())
                self._answer(route, replace(reply, receipt=leavers))
            caller.has_final_snapshots = self.is_over and caller.offset is not None

    def send_news(self, urgency: Urgency) -> None:
        """Tells each caller to fetch snapshots, unless it has been told as urgently and has yet to."""
        for route, caller in self._callers.items():
            if urgency > caller.news:
                caller.news = urgency
                self._answer(route, wire.News(urgency))

    def _send_disputes(self, keys: set[str]) -> None:
        if keys:
            for route in self._callers:
                self._answer(route, wire.News(Urgency.HIGH, frozenset(keys)))

    def shared_digests(self) -> Digests:
        """The digests of groups that span hosts. They are read afresh, so that all hosts' are of one time."""
        self._send_disputes(self._comparer.compare(min_interval=0.0))
        furthest = self._comparer.furthest
        spanning = self._observer.groups_spanning_hosts(furthest)
        return {key: digests for key, digests in furthest.items() if key in spanning}

    def on_heartbeat(self, route: bytes, heartbeat: wire.Heartbeat, coordinator: Host | None) -> None:
        """Replies to a heartbeat. `coordinator` is the other host that this one follows, if any."""
        table = self._table
        if route not in self._callers:  # News that was sent on an earlier connection may be lost.
            self._callers[route] = _Caller(0.0, news=Urgency.HIGH if self._urgent_facts else Urgency.SOME)
        caller = self._callers[route]
        caller.heard_at = self._timing.now()
        caller.offset = heartbeat.offset
        digests_before = caller.digests
        caller.digests = self.shared_digests() if heartbeat.is_coordinator else {}
        stored_ranks = sorted(rank for host in table.final_snapshots for rank in table.hosts[host].ranks)
        reply = wire.HeartbeatReply(
            host=table.here,
            sent_at=heartbeat.sent_at,
            answered_at=self._timing.clock(),
            news=caller.news,
            is_over=self.is_over,
            coordinator=coordinator,
            state=None if heartbeat.offset else table.state(),
            stored_ranks=to_ranges(stored_ranks),
            digests=changed_digests(digests_before, caller.digests) or None,
        )
        self._answer(route, reply)

    def on_snapshot_request(self, route: bytes, request: wire.SnapshotRequest) -> None:
        caller = self._callers.setdefault(route, _Caller(self._timing.now()))
        caller.offset = request.offset
        caller.news = Urgency.NONE
        caller.has_final_snapshots = self.is_over
        reply = self._snapshot_reply(request.round, request.offset, request.history, request.detailed_groups)
        self._answer(route, reply)

    def _snapshot_reply(
        self, round: int | None, offset: Offset, history: int, detailed_groups: frozenset[str]
    ) -> wire.SnapshotReply:
        if self._prefetch:
            self._collected |= self._stack_collector.collected_within(_MAX_PREFETCHED_STACK_AGE)
        self._observer.discover()
        if self.is_over:  # Nobody will ask again, so include the history that a report needs.
            history = MAX_HISTORY // self._observer.job.world_size
        ranks = (
            translate(without_checkpoints(rank, history, detailed_groups), offset)
            for rank in self._observer.snapshot(history).ranks
        )
        packed = self._packer.pack(ranks, detailed_groups)
        collected = self._collected
        if round is not None:  # Only a round takes note of them.
            self._collected = set()
        return wire.SnapshotReply(round, self._timing.clock(), packed, self.is_over, tuple(collected))

    def on_commands(self, route: bytes, commands: wire.Commands) -> None:
        for event in commands.events:
            self._notifier.publish(event)
        job = self._observer.snapshot()
        self._notifier.notify_deaths(job, from_ranges(commands.dead))
        self._notifier.deliver(job, commands.failures)
        if stop := commands.stop:
            self._table.stopped.merge(stop.ranks)
            self._table.stopped_at = self._timing.clock() - stop.seconds_ago
            own = (rank for rank in self._observer.ranks if any(rank in range(*each) for each in stop.ranks))
            self._notifier.release_stopped(list(own))
        if commands.may_end_ranks:
            self._answer(route, wire.Delivered())
        self._notifier.request_traces(commands.trace)
        self._stack_collector.ask_watchdogs(commands.sample)
        for rank, text in commands.logs:
            self._notifier.log(rank, text)
        for rank in commands.inspect:
            if rank in self._observer.ranks:
                self._collecting.add(rank)
            else:  # It has not been seen here, so there is nothing to wait for.
                self._collected.add(rank)
        if commands.timeout_is_near:
            self._stack_collector.prefetch_native_frames(job)
        offset = self._callers[route].offset if route in self._callers else None
        if self._prefetch and offset and commands.timeout_at is not None:
            self._prefetch.expect_timeout(commands.timeout_at - offset.most, job.ranks)
        if commands.forget:
            self._observer.forget_groups(set(commands.forget))
            self._packer.forget(commands.forget)

"""Finds an idle job on several hosts: each reports its own ranks, and the coordinator's judge decides.

This does not use the rounds, which no longer ask a host once its ranks have left. A host whose ranks make
calls or move sends nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from hangless.monitor._protocol import JobInfo
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.idle._announcer import IdleAnnouncer
from hangless.monitor.idle._judge import IdleJudge
from hangless.monitor.idle._watch import IdleWatch
from hangless.monitor.net import _idle_messages as idle
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._channel import Channel
from hangless.monitor.net._clocks import translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packer, unpack
from hangless.monitor.net._rank_ranges import to_ranges
from hangless.monitor.net._timing import Timing
from hangless.record._events import Event
from hangless.record._snapshot import JobSnapshot, RankSnapshot
from hangless.record._verdict import Verdict


class IdleReporter:
    """The side that every monitor has: it tells the coordinator of this host, and takes its decisions."""

    def __init__(self, watch: IdleWatch, announcer: IdleAnnouncer, channel: Channel) -> None:
        self._watch = watch
        self._announcer = announcer
        self._channel = channel
        self._route: bytes | None = None
        """To the coordinator that called last."""
        self._is_over = False
        self._sent: idle.Idleness | None = None

    @property
    def is_watching(self) -> bool:
        """Whether ranks that have finished still run here, so that there may yet be something to print."""
        return bool(self._sent and self._sent.has_finished and self._sent.remaining)

    def poll(self, *, is_over: bool) -> None:
        """Reports at once what must not wait for a heartbeat: motion, and the end of ranks.

        Call it before the agent's, or the coordinator would end the job before it knows of remaining ranks.
        """
        self._is_over = is_over
        if is_over or self._sent:
            now = self._watch.idleness()
            sent = self._sent
            if (
                sent is None
                or now.still_for < sent.still_for
                or replace(now, still_for=sent.still_for) != sent
            ):
                self._report()

    def on_call(self, route: bytes, call: wire.Call) -> None:
        match call:
            case wire.Heartbeat(is_coordinator=True):
                self._route = route
                self._report()
            case idle.IdleSnapshotRequest():
                if (ranks := self._watch.snapshots_with_stacks()) is not None:
                    self._channel.answer(route, idle.IdleSnapshotReply(Packer().pack(ranks)))
            case idle.IdleWarning() | idle.IdleVerdict():
                self._announcer.announce(call)

    def _report(self) -> None:
        has_news = self._is_over or self._watch.is_still
        if has_news or self._sent:  # Once more after the ranks have moved, to take back the last report.
            idleness = self._watch.idleness()
            self._sent = idleness if has_news else None
            if self._route is not None:
                self._channel.answer(self._route, idleness)


class _Report(NamedTuple):
    idleness: idle.Idleness
    heard_at: float


class IdleCollector:
    """The coordinator's side: it keeps the hosts' reports, and fetches their stacks when the judge is due."""

    def __init__(
        self,
        job: JobInfo,
        table: HostTable,
        timing: Timing,
        gather: Gather,
        channel: Channel,
        announcer: IdleAnnouncer,
        write_report: Callable[[JobSnapshot, Verdict], Verdict],
        publish: Callable[[Event], None],
    ) -> None:
        self._world_size = job.world_size
        self._table = table
        self._timing = timing
        self._gather = gather
        self._channel = channel
        self._announcer = announcer
        self._judge = IdleJudge(job, write_report, publish)
        self._reports: dict[str, _Report] = {}
        self._snapshots: dict[str, tuple[RankSnapshot, ...]] = {}

    def on_answer(self, host: str, answer: wire.Answer) -> None:
        match answer:
            case idle.Idleness():
                self._reports[host] = _Report(answer, self._timing.now())
            case idle.IdleSnapshotReply():
                ranks = unpack(answer.packed, self._world_size)
                contact = self._gather.contacts.get(host)
                if ranks is not None and contact and contact.offset:
                    self._snapshots[host] = tuple(translate(rank, contact.offset) for rank in ranks)

    def keeps_job_open(self) -> bool:
        """Whether the monitors should stay, although every rank has left the job."""
        hosts = self._hosts()
        # Without word from a host, the job could never be called idle.
        return len(hosts) == len(self._table.hosts) and self._judge.keeps_watching(list(hosts.values()))

    def step(self) -> None:
        """Does the judging that is due. Call it with each round of heartbeats."""
        # An earlier coordinator may have given the verdict, and the job must not get a second.
        self._judge.verdict = self._judge.verdict or self._announcer.verdict
        by_host = self._hosts() if self._reports else {}
        hosts = list(by_host.values())
        awaited = [host for host, each in by_host.items() if each.remaining and host not in self._snapshots]
        if not self._judge.is_due(hosts):
            self._snapshots.clear()
        elif awaited:
            for host in awaited:
                self._channel.call(self._table.hosts[host], idle.IdleSnapshotRequest())
        elif notice := self._judge.decide(hosts, self._take_snapshot()):
            self._tell_all(notice)
        if self._judge.verdict:  # Again each time, since it may be lost.
            self._tell_all(self._judge.verdict)

    def _tell_all(self, notice: idle.IdleWarning | idle.IdleVerdict) -> None:
        for host in self._table.hosts.values():
            if host.id != self._table.here.id:
                self._channel.call(host, notice)
        # Last, since a verdict ends this host's ranks. Not as a call: it may exit before it reads one.
        self._announcer.announce(notice)

    def _take_snapshot(self) -> JobSnapshot:
        by_host = self._table.final_snapshots | self._snapshots
        self._snapshots = {}
        ranks = sorted((rank for ranks in by_host.values() for rank in ranks), key=lambda rank: rank.rank)
        return JobSnapshot(self._world_size, self._timing.clock(), tuple(ranks))

    def _hosts(self) -> dict[str, idle.Idleness]:
        """The reports that still hold. A host that has finished may be taken away, and needs no new one."""
        table = self._table
        now = self._timing.now()
        hosts = {}
        for host in table.hosts.values():
            if host.id not in self._reports and table.ended.has_all(host):
                ended = idle.Idleness(0.0, (), to_ranges(host.ranks), math.inf, math.inf, has_finished=True)
                self._reports[host.id] = _Report(ended, now)
            if report := self._reports.get(host.id):
                age = now - report.heard_at
                if not report.idleness.remaining:
                    hosts[host.id] = replace(report.idleness, still_for=report.idleness.still_for + age)
                elif age < self._timing.expiry_timeout:
                    hosts[host.id] = report.idleness
        return hosts

"""A monitor among those of other hosts. The hub calls all, and so does an arbiter during its shrink."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Collection

from hangless.diagnosis import _text as text
from hangless.monitor._hosts import Network
from hangless.monitor.cluster import _handover as heir
from hangless.monitor.cluster._agent import Agent
from hangless.monitor.cluster._coordinator import Coordinator, collect_garbage_less_often
from hangless.monitor.cluster._election import Election
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.cluster._schedule import Schedule
from hangless.monitor.local._observer import Observer
from hangless.monitor.local._stack_collector import StackCollector
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._channel import Channel
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import HostJoinRequest, Urgency
from hangless.monitor.net._rank_ranges import Runs, from_runs
from hangless.monitor.net._timing import Timing
from hangless.monitor.shrink._arbiter import Arbiter
from hangless.monitor.shrink._relay import Relay
from hangless.monitor.shrink._waiters import Waiters
from hangless.monitor.status._local import LocalStatus
from hangless.monitor.status._remote import RemoteStatus
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._stderr import StderrPrinter

_LONGEST_NAP, _BUSY_NAP = 0.25, 0.02
_WARN_AFTER = 5.0
_VERDICT_TAKES = 1.0  # From another host, after this one's ranks have failed.
_COMPARING_TAKES = 3.0  # Ranks that ended well may turn out to have made other CUDA calls than the rest.


class ClusterNode:
    def __init__(
        self,
        network: Network,
        observer: Observer,
        inspector: StackCollector,
        herald: Notifier,
        voice: StderrPrinter,
        applicants: Waiters,
        arbiter: Arbiter,
        glimpse: LocalStatus,
    ) -> None:
        job = observer.job
        collect_garbage_less_often(job.world_size)
        here = next(host for host in network.hosts if host.id == network.here)
        pace = self._pace = Timing(network.unreachable_after, job.world_size)
        roster = self._roster = HostTable(here, pace)
        channel = self._channel = Channel(network.secret, here, job.world_size, pace)
        self.fds = channel.fds
        self.farewell: wire.JobEnded | None = None
        self._observer, self._herald, self._arbiter = observer, herald, arbiter
        self._election, self._schedule = Election(roster, pace), Schedule(pace, job.world_size)
        self._spoke = Agent(roster, pace, observer, inspector, herald, channel.answer)
        self._survey = Gather(roster, pace, job.world_size, channel.call)
        self._hub = Coordinator(job, roster, channel.call)
        self._relay = Relay(applicants, roster, pace, channel.call)
        self.remote_status = RemoteStatus(roster, pace, glimpse, channel.call)
        self._is_hub = self._may_be_late = self._has_warned = False
        self._covered: list[str] | list[Runs] = []
        self._beat_at = -math.inf
        self._work_before_round = 0.0
        self._voice = voice
        self._needed_at = time.monotonic()

    def learn(self, network: Network, listener: socket.socket | None) -> None:
        for host in network.hosts:
            self._roster.add(host)
        if listener:
            self._channel.listen(listener)

    @property
    def may_be_late(self) -> bool:
        """Whether a verdict may rightly be late."""
        return self._may_be_late or (not self._is_hub and self._election.silence > 1.5 * self._pace.beat)

    def may_exit(self, *, is_over: bool) -> bool:
        """It stays after its ranks, as a hub or an arbiter may have to."""
        return self.farewell is not None

    def on_alarm(self) -> None:
        self._spoke.report(Urgency.HIGH)

    def sleep_time(self) -> float:
        """How long the monitor may sleep, unless a socket wakes it."""
        if self._channel.has_input:
            return 0.0
        naps = [_LONGEST_NAP, self._pace.beat / 2]
        if self._spoke.is_busy or self._survey.round or self.remote_status.is_busy:
            naps.append(_BUSY_NAP)
        if self._survey.contacts:
            naps.append(self._beat_at + self._pace.beat - self._pace.now())
            naps.append(math.inf if self._survey.round else self._schedule.due_in())
        return max(0.0, min(naps))

    def step(self, *, had_events: bool, ranks_changed: bool, is_over: bool) -> None:
        """Messages come first, so that no host is taken for silent whose answer is waiting here."""
        self._channel.maintain()
        self._spoke.watch(stirred=ranks_changed, is_over=is_over)
        for route, call in self._channel.calls():
            self._on_call(route, call)
        for host, answer in self._channel.answers():
            self._on_answer(host, answer)
        self._relay.poll()
        self._choose_whom_to_call()
        if self._survey.contacts:
            if self._pace.now() >= self._beat_at + self._pace.beat:
                self._beat()
            self._run_rounds()
        if not is_over:
            self._needed_at = time.monotonic()
        elif self.farewell is None and not self._voice.is_muted:
            has_more_to_say = time.monotonic() < self._needed_at + self._more_to_say_within()
            if not has_more_to_say:
                self._voice.mute()

    def _more_to_say_within(self) -> float:
        if self._herald.has_ruled:
            return 0.0
        if not self._observer.ended_well():
            return _VERDICT_TAKES
        return _COMPARING_TAKES if self._spoke.shared_digests() else 0.0

    def finish(self) -> None:
        assert self.farewell is not None
        if self.farewell.post_mortem and not self._observer.job.quiet:
            self._voice.say(self.farewell.post_mortem)
        self._voice.mute()
        if not self.farewell.failed and not self._herald.has_ruled:
            self._observer.remove_ledgers_if_clean()
        self._channel.close()

    def _on_call(self, route: bytes, call: wire.Call) -> None:
        match call:
            case wire.Heartbeat():
                if host := self._roster.add(call.host):
                    follows = call.is_hub and self._election.on_beat(host, self._spoke.is_over)
                    self._roster.learn(call.lore, from_hub=follows)
                    self._may_be_late = call.may_be_late if follows else self._may_be_late
                    self._spoke.on_beat(route, call, self._election.hub)
            case wire.SnapshotRequest():
                self._spoke.on_ask(route, call)
            case wire.Commands():
                self._spoke.on_orders(route, call)
            case wire.FinalSnapshots():
                heir.store_final_snapshots(call, self._roster, self._observer.job.world_size)
            case wire.JobEnded():
                self.farewell = call if self._spoke.is_over else None
            case wire.HostStatusRequest():
                self._channel.answer(route, self.remote_status.answer_to(call))
            case HostJoinRequest():
                if self._arbiter.hear(route, call, self._pace.now()):
                    self._schedule.want(Urgency.HIGH)
                self._channel.answer(route, self._arbiter.answer_to(call) or wire.Undecided(call.group))

    def _on_answer(self, host: str, answer: wire.Answer) -> None:
        match answer:
            case wire.HeartbeatReply():
                self._survey.on_echo(host, answer)
                self._schedule.want(answer.news)
                if answer.digests and self._is_hub and self._hub.compare(answer.digests):
                    self._schedule.want(Urgency.HIGH)
            case wire.News():
                if not answer.disputed or (self._is_hub and self._hub.compare({}, answer.disputed)):
                    self._schedule.want(answer.urgency)
            case wire.SnapshotReply():
                self._survey.on_sample(host, answer)
                if self._is_hub and answer.is_over and host in self._roster.finals:
                    self._on_finished(host)
            case wire.HostStatusReply():
                self.remote_status.on_answer(host, answer)
            case _:
                self._relay.on_answer(host, answer)

    def _on_finished(self, host: str) -> None:
        self._schedule.want(Urgency.HIGH)
        heir.send_final_snapshots([host], self._roster, self._survey, self._channel.call)
        if host == self._roster.here.id:  # All should know before this host is taken away.
            self._beat_at = -math.inf

    def _choose_whom_to_call(self) -> None:
        roster = self._roster
        if first := self._election.new_first_host():  # It may not know of this one yet.
            self._channel.call(first, wire.Heartbeat(roster.here, self._pace.clock(), None, roster.lore()))
        self._is_hub = self._election.is_hub(self._spoke.is_over)
        covered = roster.order() if self._is_hub else self._arbiter.groups
        if covered is self._covered or covered == self._covered:
            return
        self._covered = covered
        hosts: Collection[str] = roster.order()
        if not self._is_hub:
            members = (rank for group in self._arbiter.groups for rank in from_runs(group))
            hosts = {roster.host_of[rank] for rank in members if rank in roster.host_of}
        if new := self._survey.cover(hosts):
            self._survey.beat(new, is_hub=self._is_hub, may_be_late=self._may_be_late)

    def _beat(self) -> None:
        pace, survey = self._pace, self._survey
        self._beat_at = pace.now()
        if self._is_hub:
            may_answer_yet = any(seconds < pace.limit + pace.lapse for _, seconds in survey.silences())
            self._may_be_late = may_answer_yet or self._hub.judge.may_be_late
            self._warn_of_unheard_hosts()
            if self._roster.finals:
                heir.send_final_snapshots(self._roster.finals, self._roster, survey, self._channel.call)
        survey.beat(survey.contacts, is_hub=self._is_hub, may_be_late=self._may_be_late)

    def _run_rounds(self) -> None:
        survey, hub, schedule = self._survey, self._hub, self._schedule
        is_ending = self._is_hub and self._spoke.is_over and survey.has_nothing_to_wait_for()
        if is_ending:
            schedule.want(Urgency.HIGH)
        elif self._arbiter.groups or (self._is_hub and hub.judge.expects_news):
            schedule.want(Urgency.SOME)
        if survey.round is None and not schedule.due_in():
            schedule.begin()
            self._work_before_round = time.thread_time()
            survey.begin_round(hub.history, hub.names)
        if finished := survey.finish_round():
            round, job = finished
            for route, decision in self._arbiter.settle(job, self._pace.now() - self._pace.lapse):
                self._channel.answer(route, decision)
            if is_ending:
                self._say_farewell(hub.conclude(job))
            elif self._is_hub:
                hub.consider(round, job)
                hub.catch_up()
            cost = time.thread_time() - self._work_before_round
            wants_more, awaits_stacks = self._is_hub and hub.wants_more, self._is_hub and hub.awaits_stacks
            schedule.end(cost, wants_more=wants_more, awaits_stacks=awaits_stacks)

    def _say_farewell(self, farewell: wire.JobEnded) -> None:
        self.farewell = farewell
        for host in self._survey.contacts:
            self._channel.call(self._roster.hosts[host], farewell)

    def _warn_of_unheard_hosts(self) -> None:
        """Behind a firewall every monitor is a hub, so only the one with rank 0 warns."""
        roster, now = self._roster, self._pace.now()
        active = [rank for rank, watched in self._observer.ranks.items() if watched.active]
        if self._has_warned or roster.here.ranks[0] != 0 or not active:
            return
        unheard = [
            roster.hosts[host] for host in roster.order() if not roster.heard.has_any(roster.hosts[host])
        ]
        if any(now > roster.known_at[host.id] + _WARN_AFTER for host in unheard):
            self._has_warned, first = True, unheard[0]
            where = f"{first.address} port {first.port}" if first.port else "it found no free port"
            others = f" and {text.plural(len(unheard) - 1, 'more host')}" if unheard[1:] else ""
            self._herald.log(
                min(active),
                f"the monitor on {text.clean(first.name, 64)} ({where}){others} cannot be reached. "
                "The job is not affected, but verdicts will have less detail. If there is a firewall, "
                "open a range of ports in it and set HANGLESS_PORTS to that.",
            )

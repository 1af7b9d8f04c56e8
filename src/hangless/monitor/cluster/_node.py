"""What the monitor does in a job on several hosts: it routes messages to its parts, and runs the rounds.

Every monitor answers calls. The coordinator also calls all hosts. So does an arbiter during its shrink,
but only the hosts of that group.
"""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Collection, Sequence

from hangless.diagnosis import _text as text
from hangless.monitor._hosts import Network
from hangless.monitor._protocol import Message, Port
from hangless.monitor.cluster._agent import Agent
from hangless.monitor.cluster._command_sender import CommandSender
from hangless.monitor.cluster._coordinator import Coordinator, collect_garbage_less_often
from hangless.monitor.cluster._election import Election
from hangless.monitor.cluster._gather import Gather, Round
from hangless.monitor.cluster._handover import OwnHandover, send_final_snapshots, store_final_snapshots
from hangless.monitor.cluster._idleness import IdleCollector, IdleReporter
from hangless.monitor.cluster._leavers import Leavers
from hangless.monitor.cluster._schedule import Schedule
from hangless.monitor.idle._announcer import IdleAnnouncer
from hangless.monitor.idle._watch import IdleWatch
from hangless.monitor.local._observer import Observer
from hangless.monitor.local._stack_collector import StackCollector
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._channel import Channel
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import Urgency
from hangless.monitor.net._prober import Prober
from hangless.monitor.net._rank_ranges import RankRanges, from_ranges
from hangless.monitor.net._timing import Timing
from hangless.monitor.shrink._arbiter import Arbiter
from hangless.monitor.shrink._relay import Relay
from hangless.monitor.shrink._waiters import Waiters
from hangless.monitor.status._local import LocalStatus
from hangless.monitor.status._remote import RemoteStatus
from hangless.monitor.verdicts._notifier import Notifier
from hangless.monitor.verdicts._printing_rule import claims_post_mortem
from hangless.monitor.verdicts._stderr import StderrPrinter
from hangless.record._agreement import has_conflicts
from hangless.record._events import EventKind, new_event
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Area

# The longest sleep between two steps: when idle, and while some part has work under way.
_POLL_INTERVAL = 0.25
_BUSY_POLL_INTERVAL = 0.02
# How often the hosts are searched for those that are late, which takes long in a large job.
_LATENESS_CHECK_INTERVAL = 0.1
# A host that has never answered gets a warning after this long, which leaves time for a slow start.
_FIRST_ANSWER_TIMEOUT = 5.0
# Once this host's ranks have ended, the monitor gives up standard error, for which a launcher may wait.
# If they failed, it first waits this long for the coordinator's verdict, so that it can print that.
_VERDICT_TIMEOUT = 1.0
# If they ended well, it waits this long only where a warning about their calls may still come, or their CUDA
# calls are still to be compared with those of other hosts. Digests travel with heartbeats, which is slow.
_COMPARISON_TIMEOUT = 3.0


class ClusterNode:
    """The monitor's mode in a job on several hosts. See `Mode` in `monitor/_server.py`."""

    def __init__(
        self,
        network: Network,
        observer: Observer,
        stack_collector: StackCollector,
        notifier: Notifier,
        printer: StderrPrinter,
        waiters: Waiters,
        arbiter: Arbiter,
        local_status: LocalStatus,
        idle_watch: IdleWatch,
        send: Callable[[int, Message, Sequence[int]], bool] = lambda *_: False,
    ) -> None:
        job = observer.job
        collect_garbage_less_often(job.world_size)
        here = next(host for host in network.hosts if host.id == network.here)
        timing = Timing(network.unreachable_after, job.world_size)
        table = HostTable(here, timing)
        channel = Channel(network.secret, here, job.world_size, timing)
        self.fds = channel.fds
        self.remote_status = RemoteStatus(table, timing, local_status, channel.call)
        self._timing = timing
        self._table = table
        self._channel = channel
        self._observer = observer
        self._notifier = notifier
        self._printer = printer
        self._arbiter = arbiter
        self._send = send
        self._election = Election(table, timing)
        self._schedule = Schedule(timing, job.world_size)
        self._agent = Agent(table, timing, observer, stack_collector, notifier, channel.answer)
        self._gather = Gather(table, timing, job.world_size, channel.call)
        self._command_sender = CommandSender(table, timing, channel.call)
        self._coordinator = Coordinator(job, table, self._command_sender.send, notifier.publish)
        self._relay = Relay(waiters, table, timing, channel.call)
        self._prober = Prober(table, timing)
        self._leavers = Leavers()
        self._own_handover = OwnHandover(table, self._gather, channel.call)
        announcer = IdleAnnouncer(observer, notifier, printer)
        self._idle_reporter = IdleReporter(idle_watch, announcer, channel)
        write_report = self._coordinator.diagnoser.write_report
        self._idle_collector = IdleCollector(
            job, table, timing, self._gather, channel, announcer, write_report, notifier.publish
        )

        self._is_coordinator = False
        self._may_be_late = False
        self._has_warned = False
        self._job_ended: wire.JobEnded | None = None
        # The end of the other hosts, if this one was out of reach then and its ranks still ran.
        self._earlier_end = wire.JobEnded()
        self._ranks_with_port: set[int] = set()
        self._lateness_checked_at = -math.inf
        # What the hosts to call were last chosen from: all hosts, or the members of shrinking groups.
        self._hosts_chosen_from: list[str] | list[RankRanges] = []
        self._heartbeats_sent_at = -math.inf
        self._cpu_time_before_round = 0.0
        # Set by the first step, so that a slow start does not use up the wait before stderr is released.
        self._ranks_last_active_at = 0.0

    def add_hosts(self, network: Network, listener: socket.socket | None) -> None:
        """Takes what a rank knows of the hosts, and the socket to listen on if it has sent that."""
        for host in network.hosts:
            self._table.add(host)
        if listener:
            self._channel.listen(listener)

    @property
    def may_be_late(self) -> bool:
        coordinator_is_silent = not self._is_coordinator and self._election.silence > self._timing.late_after
        return self._may_be_late or coordinator_is_silent

    def may_exit(self, *, is_over: bool) -> bool:
        """Only once the whole job has ended: until then this monitor may have to coordinate or arbitrate."""
        return self._job_ended is not None

    def on_alarm(self) -> None:
        self._agent.send_news(Urgency.HIGH)

    def on_leaving(self, connection: socket.socket) -> None:
        self._leavers.add(connection)

    def sleep_time(self) -> float:
        if self._channel.has_input:
            return 0.0
        timing = self._timing
        limits = [_POLL_INTERVAL, timing.heartbeat_interval / 2]  # `Timing.now` relies on the second.
        is_busy = self._agent.is_busy or self.remote_status.is_busy or self._prober.is_busy
        if is_busy or self._gather.round or self._election.is_imminent or self._command_sender.is_holding:
            limits.append(_BUSY_POLL_INTERVAL)
        if self._gather.contacts:
            limits.append(self._heartbeats_sent_at + timing.heartbeat_interval - timing.now())
            if not self._gather.round:
                limits.append(self._schedule.due_in())
        return max(0.0, min(limits))

    def step(self, *, had_events: bool, ranks_changed: bool, is_over: bool) -> None:
        self._channel.maintain()
        self._idle_reporter.poll(is_over=is_over)
        self._share_port()
        leavers = self._leavers.count if self._leavers else 0
        self._agent.poll(ranks_changed=ranks_changed, is_over=is_over, leavers=leavers)
        # Read before the messages and used after them, since a host's last message comes before its hang-up.
        hung_up = self._channel.hosts_that_hung_up()
        has_caller_hung_up = self._channel.has_caller_hung_up()
        # Messages come before timeouts, so that no host is taken for silent whose answer is waiting here.
        for route, call in self._channel.calls():
            self._idle_reporter.on_call(route, call)
            self._on_call(route, call)
        for host, answer in self._channel.answers():
            self._idle_collector.on_answer(host, answer)
            self._on_answer(host, answer)
        self._probe_silent_hosts(hung_up, has_caller_hung_up)
        self._relay.poll()
        self._choose_hosts_to_call()
        if self._leavers and self._is_coordinator and not self._own_handover.send():
            self._leavers.release(self._leavers.count)
        if self._gather.contacts:
            if self._timing.now() >= self._heartbeats_sent_at + self._timing.heartbeat_interval:
                self._send_heartbeats()
            self._advance_round()
        self._command_sender.poll()
        # `is_over` is older than this step, which may have found the ledger of a rank that is still running.
        is_active = not is_over or any(process.active for process in self._observer.ranks.values())
        is_active |= self._idle_reporter.is_watching
        if is_active or not self._ranks_last_active_at:
            self._ranks_last_active_at = time.monotonic()
        if not is_active:
            self._release_stderr_if_due()

    def finish(self) -> None:
        assert self._job_ended is not None
        self._command_sender.flush()
        for route, call in self._channel.calls():  # The coordinator's last warnings for its own host.
            if isinstance(call, wire.Commands):
                self._agent.on_commands(route, call)
        self._leavers.release(self._leavers.count)
        verdict = self._job_ended.post_mortem or self._earlier_end.post_mortem
        if verdict:
            self._notifier.note_published(verdict)
        self._observer.job.event_claims().note_job_ended()
        if verdict and claims_post_mortem(self._observer.job, verdict):
            self._printer.print(verdict.message)
        self._printer.release()
        if not (self._job_ended.failed or self._earlier_end.failed or self._notifier.has_verdict):
            self._observer.remove_ledgers_if_clean()
        self._channel.close()

    def _share_port(self) -> None:
        """Gives each rank the listening socket, so that the port stays open if only this monitor is lost."""
        if listener := self._channel.listener:
            for rank in self._observer.ranks.keys() - self._ranks_with_port:
                if self._send(rank, Port(), [listener.fileno()]):
                    self._ranks_with_port.add(rank)

    def _probe_silent_hosts(self, hung_up: list[str], has_caller_hung_up: bool) -> None:
        now = self._timing.now()
        coordinator = None if self._is_coordinator else self._election.coordinator
        if coordinator and has_caller_hung_up:
            self._prober.on_hang_up(coordinator.id)
        elif coordinator and self._election.silence > self._timing.late_after:
            self._prober.suspect([coordinator.id])
        for host in hung_up:
            if host not in self._table.final_snapshots:
                self._prober.on_hang_up(host)
        if now >= self._lateness_checked_at + _LATENESS_CHECK_INTERVAL:
            self._lateness_checked_at = now
            self._prober.suspect(self._gather.overdue_hosts())
        if self._prober.poll():
            self._schedule.request_round(Urgency.HIGH)

    def _on_call(self, route: bytes, call: wire.Call) -> None:
        match call:
            case wire.Heartbeat():
                self._on_heartbeat(route, call)
            case wire.SnapshotRequest():
                self._agent.on_snapshot_request(route, call)
            case wire.Commands():
                # A stop without a verdict is judged again, since this monitor may see what the other did not.
                if call.stop and call.stop.verdict and not self._is_coordinator:
                    self._coordinator.note_stop_verdict(call.stop.verdict, self._timing.clock())
                self._agent.on_commands(route, call)
            case wire.FinalSnapshots():
                store_final_snapshots(call, self._table, self._observer.job.world_size)
                if call.receipt:
                    self._channel.answer(route, wire.Receipt(call.receipt))
            case wire.Receipt():
                self._leavers.release(call.number)
            case wire.JobEnded() if self._agent.is_over:
                self._job_ended = call
            case wire.JobEnded():  # A monitor whose ranks still run stays, and will end the job by itself.
                self._earlier_end = call
                self._table.ended.merge(call.ended)
                self._gather.note_ended_hosts()
            case wire.HostStatusRequest():
                self._channel.answer(route, self.remote_status.reply_to(call))
            case wire.HostJoinRequest():
                if self._arbiter.on_request(route, call, self._timing.now()):
                    self._schedule.request_round(Urgency.HIGH)
                self._channel.answer(route, self._arbiter.decision_for(call) or wire.Undecided(call.group))

    def _on_heartbeat(self, route: bytes, heartbeat: wire.Heartbeat) -> None:
        host = self._table.add(heartbeat.host)
        if host is None:
            return
        self._prober.clear(host.id)
        follows = heartbeat.is_coordinator and self._election.on_heartbeat(host, self._agent.is_over)
        self._table.merge(heartbeat.state, from_coordinator=follows)
        if follows:
            self._may_be_late = heartbeat.may_be_late
        self._agent.on_heartbeat(route, heartbeat, self._election.coordinator)

    def _on_answer(self, host: str, answer: wire.Answer) -> None:
        coordinator = self._coordinator
        self._prober.clear(host)
        match answer:
            case wire.HeartbeatReply():
                self._gather.on_heartbeat_reply(host, answer)
                self._schedule.request_round(answer.news)
                if answer.digests and self._is_coordinator and coordinator.compare_digests(answer.digests):
                    self._schedule.request_round(Urgency.HIGH)
            case wire.News() if answer.disputed:
                if self._is_coordinator and coordinator.compare_digests({}, answer.disputed):
                    self._schedule.request_round(answer.urgency)
            case wire.News():
                self._schedule.request_round(answer.urgency)
            case wire.SnapshotReply():
                self._gather.on_snapshot_reply(host, answer)
                if self._is_coordinator and answer.is_over and host in self._table.final_snapshots:
                    self._on_host_finished(host)
                if answer.receipt and host == self._table.here.id:
                    self._own_handover.receipt = answer.receipt
                elif answer.receipt and self._is_coordinator:
                    self._channel.call(self._table.hosts[host], wire.Receipt(answer.receipt))
            case wire.Delivered():
                self._command_sender.on_delivered(host)
            case wire.Receipt():
                self._leavers.release(answer.number)
            case wire.HostStatusReply():
                self.remote_status.on_reply(host, answer)
            case wire.Undecided() | wire.Decision():
                self._relay.on_answer(host, answer)

    def _on_host_finished(self, host: str) -> None:
        self._schedule.request_round(Urgency.HIGH)
        send_final_snapshots([host], self._table, self._gather, self._channel.call)
        if host == self._table.here.id:  # Send heartbeats at once: all should know before this host goes.
            self._heartbeats_sent_at = -math.inf

    def _choose_hosts_to_call(self) -> None:
        """Runs the election. The coordinator calls all hosts, an arbiter its groups', and others none."""
        table = self._table
        if first := self._election.new_first_host():  # It may not know of this host yet.
            self._channel.call(first, wire.Heartbeat(table.here, self._timing.clock(), None, table.state()))
        self._is_coordinator = self._election.update(self._agent.is_over)
        basis = table.order() if self._is_coordinator else self._arbiter.groups
        # The test of identity saves comparing thousands of hosts in every step.
        if basis is self._hosts_chosen_from or basis == self._hosts_chosen_from:
            return
        self._hosts_chosen_from = basis
        hosts: Collection[str] = table.order()
        if not self._is_coordinator:
            members = (rank for group in self._arbiter.groups for rank in from_ranges(group))
            hosts = {table.host_of[rank] for rank in members if rank in table.host_of}
        if new := self._gather.set_hosts(hosts):
            self._gather.send_heartbeats(
                new, is_coordinator=self._is_coordinator, may_be_late=self._may_be_late
            )

    def _send_heartbeats(self) -> None:
        gather = self._gather
        self._heartbeats_sent_at = self._timing.now()
        if self._is_coordinator:
            longest_wait = self._timing.unreachable_after + self._timing.expiry_timeout
            host_may_yet_answer = any(silence < longest_wait for _, silence in gather.silences())
            self._may_be_late = host_may_yet_answer or self._coordinator.diagnoser.may_be_late
            self._warn_of_unheard_hosts()
            self._idle_collector.step()
            if self._table.final_snapshots:
                send_final_snapshots(self._table.final_snapshots, self._table, gather, self._channel.call)
        gather.send_heartbeats(
            gather.contacts, is_coordinator=self._is_coordinator, may_be_late=self._may_be_late
        )

    def _advance_round(self) -> None:
        """Begins a round if one is due, and acts on a round that has finished."""
        gather = self._gather
        coordinator = self._coordinator
        schedule = self._schedule
        job_is_over = self._is_coordinator and self._agent.is_over and gather.has_nothing_to_wait_for()
        job_is_over = job_is_over and not self._idle_collector.keeps_job_open()
        if job_is_over:
            schedule.request_round(Urgency.HIGH)
        elif self._arbiter.groups or (self._is_coordinator and coordinator.needs_polling):
            schedule.request_round(Urgency.SOME)
        if gather.round is None and schedule.due_in() == 0:
            schedule.on_round_begin()
            self._cpu_time_before_round = time.thread_time()
            gather.begin_round(coordinator.history, coordinator.detailed_groups)
        if finished := gather.finish_round():
            self._on_round_finished(*finished, job_is_over)

    def _on_round_finished(self, round: Round, job: JobSnapshot, job_is_over: bool) -> None:
        coordinator = self._coordinator
        renewed_since = self._timing.now() - self._timing.expiry_timeout
        for route, decision in self._arbiter.decide(job, renewed_since):
            self._channel.answer(route, decision)
        if job_is_over:
            self._job_ended = coordinator.post_mortem(job, has_verdict=self._notifier.has_verdict)
            for host in self._gather.contacts:
                self._channel.call(self._table.hosts[host], self._job_ended)
        elif self._is_coordinator:
            coordinator.diagnose(round, job)
            coordinator.run_deferred_work()
        self._schedule.on_round_end(
            cost=time.thread_time() - self._cpu_time_before_round,
            needs_details=self._is_coordinator and coordinator.needs_details,
            awaits_stacks=self._is_coordinator and coordinator.awaits_stacks,
        )

    def _release_stderr_if_due(self) -> None:
        """Gives up standard error once no verdict is expected any more. This host's ranks have ended."""
        if self._job_ended is not None or self._printer.is_released:
            return
        if self._command_sender.is_holding or self._channel.has_own_calls:  # They may have a verdict.
            return
        if self._notifier.has_verdict:
            timeout = 0.0
        elif not self._observer.ended_well():
            timeout = _VERDICT_TIMEOUT
        elif self._agent.shared_digests() or has_conflicts(self._observer.snapshot()):
            timeout = _COMPARISON_TIMEOUT
        else:
            timeout = 0.0
        if time.monotonic() >= self._ranks_last_active_at + timeout:
            self._printer.release()

    def _warn_of_unheard_hosts(self) -> None:
        """Warns once if some host's monitor has never answered, as behind a firewall.

        Every monitor is then a coordinator, so only the one with rank 0 warns.
        """
        table = self._table
        active = [rank for rank, process in self._observer.ranks.items() if process.active]
        if self._has_warned or table.here.ranks[0] != 0 or not active:
            return
        hosts = (table.hosts[host] for host in table.order())
        unheard = [host for host in hosts if not table.heard.has_any(host)]
        now = self._timing.now()
        if not any(now > table.known_at[host.id] + _FIRST_ANSWER_TIMEOUT for host in unheard):
            return
        self._has_warned = True
        first, *rest = unheard
        where = f"{first.address} port {first.port}" if first.port else "it found no free port"
        others = f" and {text.plural(len(rest), 'more host')}" if rest else ""
        warning = (
            f"the monitor on {text.clean(first.name, 64)} ({where}){others} cannot be reached. "
            "The job is not affected, but verdicts will have less detail. If there is a firewall, "
            "open a range of ports in it and set HANGLESS_PORTS to that."
        )
        self._notifier.publish(new_event(EventKind.WARNING, warning, points_to=Area.SETUP))
        self._notifier.log(min(active), warning)

"""What the coordinator does with a snapshot of all hosts: it diagnoses it, and sends out commands."""

from __future__ import annotations

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.diagnosis.model._job_index import is_blameless
from hangless.monitor._hosts import Host
from hangless.monitor._protocol import JobInfo
from hangless.monitor.cluster._gather import Round
from hangless.monitor.cluster._stack_prefetch import MIN_WIDE_JOB_RANKS, seconds_to_next_timeout
from hangless.monitor.local._digests import DigestTable
from hangless.monitor.local._long_waits import LongWaitSampler
from hangless.monitor.local._observer import finished_groups
from hangless.monitor.local._stack_collector import MAX_STACK_AGE, timeout_is_near
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._messages import MAX_HISTORY, Digests, GroupFailure
from hangless.monitor.net._rank_ranges import RankRanges, to_ranges
from hangless.monitor.verdicts._diagnoser import Diagnoser
from hangless.monitor.verdicts._post_mortem import run_post_mortem
from hangless.monitor.verdicts._stops import StopJudge
from hangless.record._events import Event, EventKind
from hangless.record._snapshot import JobSnapshot, Kind, State
from hangless.record._verdict import Verdict, is_undiagnosed

# A group that is asked for by name costs a record from every rank. This limits their total in a round.
_MAX_DETAILED_RECORDS = 32768
# Of the new verdicts of one round, this many go to all hosts. The rest go only to the hosts that they
# concern, because the same bug may strike every host of a large job.
_MAX_BROADCAST_VERDICTS = 3
# With fewer new objects than this, collecting garbage in advance is not worth it.
_MIN_OBJECTS_TO_COLLECT = 50_000


def collect_garbage_less_often(world_size: int) -> None:
    """Raises the collector's threshold, or it would walk a large snapshot many times while it is made."""
    gc.set_threshold(max(gc.get_threshold()[0], 256 * world_size))


@dataclass
class _PendingCommands:
    """The part of `Commands` that is specific to one host, while a diagnosis still adds to it."""

    failures: list[GroupFailure] = field(default_factory=list)
    inspect: list[int] = field(default_factory=list)
    trace: list[int] = field(default_factory=list)
    sample: list[int] = field(default_factory=list)
    logs: list[tuple[int, str]] = field(default_factory=list)
    forget: set[str] = field(default_factory=set)


class Coordinator:
    """Diagnoses the whole job from each round's snapshot. Every monitor has one, but only one is in use.

    It is its diagnoser's `VerdictSink`, and turns what that finds into one `Commands` for each host.
    """

    def __init__(
        self,
        job: JobInfo,
        table: HostTable,
        call: Callable[[Host, wire.Commands], None],
        publish_here: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.diagnoser = Diagnoser(job, self, self._has_stacks, table.here.name, self._publish)
        self.history = 0
        """How many past calls of each rank the next round should ask for."""
        self.detailed_groups: frozenset[str] = frozenset()
        """The groups that the next round should ask for in detail."""
        self.needs_details = False
        """The last round lacked history or details, so another should follow at once."""
        self.awaits_stacks = False
        """A finding is held back until hosts have collected stacks."""
        self._job = job
        self._table = table
        self._call = call
        self._publish_here = publish_here
        self._world_size = job.world_size
        self._pending: dict[str, _PendingCommands] = defaultdict(_PendingCommands)
        self._dead: RankRanges = ()
        self._stop: wire.Stop | None = None
        # When another coordinator's verdict on a stop arrived here, and that verdict.
        self._others_stop: tuple[float, Verdict] | None = None
        self._stop_judge = StopJudge(
            job, self.diagnoser, self, self._has_stacks, self._release_stopped, spans_hosts=True
        )
        self._digests = DigestTable()
        self._long_waits = LongWaitSampler(self._ask_watchdogs)
        self._announced: set[Verdict] = set()
        # For each rank, the number and the start of the last round that brought its stacks.
        self._stacks_from: dict[int, tuple[int, float]] = {}
        self._round = Round(0, 0, frozenset(), 0.0, 0.0)

    @property
    def needs_polling(self) -> bool:
        """Whether there should be another round even without news."""
        return self.diagnoser.needs_polling or self._stop_judge.needs_polling

    def compare_digests(self, digests: Digests, disputed: Collection[str] = ()) -> bool:
        """Takes one host's digests, or the groups on which its own ranks differ.

        Returns whether there is a new disagreement, which needs a round.
        """
        keys = self._digests.add(digests).union(disputed).difference(self.diagnoser.decided)
        is_new = not keys <= self.detailed_groups
        self.diagnoser.suspicions.add(keys)
        self.detailed_groups |= keys
        return is_new

    def note_stop_verdict(self, verdict: Verdict, now: float) -> None:
        """Keeps another coordinator's verdict on a stop, in case this one takes over while the stop lasts."""
        self._others_stop = now, verdict

    def diagnose(self, round: Round, job: JobSnapshot) -> None:
        """Diagnoses a round's snapshot, sends the commands, and decides what the next round needs."""
        if self._others_stop:
            self._stop_judge.adopt(job, *self._others_stop)
            self._others_stop = None
        self._round = round
        self.awaits_stacks = False
        self._stacks_from.update(dict.fromkeys(round.inspected, (round.number, round.began_at)))
        self.detailed_groups = self._doubtful_group_names(job) | self.diagnoser.suspicions.groups
        full_history = MAX_HISTORY // self._world_size
        has_details = self.detailed_groups <= round.detailed_groups
        in_full = has_details and round.history == full_history
        is_done = self.diagnoser.diagnose(job, in_full=in_full) and self._stop_judge.judge(
            job, in_full=in_full
        )
        self.history = 0 if is_done else full_history
        self.needs_details = not is_done or not has_details
        self._forget_finished_groups(job)
        self._long_waits.sample_if_due(job)
        seconds = seconds_to_next_timeout(job) if self._world_size >= MIN_WIDE_JOB_RANKS else None
        self._send_commands(timeout_is_near(job), None if seconds is None else job.now + seconds)

    def run_deferred_work(self) -> None:
        """Does what could wait until the commands were sent."""
        self.diagnoser.write_deferred_reports()
        if self._pending:  # The warning that a report could not be written.
            self._send_commands()
        # Collect garbage while idle, so that the collector does not run between news and its verdict.
        is_idle = not (self.needs_details or self.awaits_stacks)
        if is_idle and gc.get_count()[0] > max(gc.get_threshold()[0] // 4, _MIN_OBJECTS_TO_COLLECT):
            gc.collect()

    def post_mortem(self, job: JobSnapshot, *, has_verdict: bool) -> wire.JobEnded:
        """Diagnoses a job that is over, and returns what all hosts should be told.

        `has_verdict` says that this host has been given one, perhaps by an earlier coordinator.
        """
        held = (group.verdict for rank in job.ranks for group in rank.groups if not group.left)
        verdicts = {*self.diagnoser.decided.values(), *filter(None, held)}
        ended = self._table.ended.ranges()
        # A job that was told to stop may have been hung.
        if has_verdict or not all(is_blameless(each) or is_undiagnosed(each) for each in verdicts):
            return wire.JobEnded(failed=True, ended=ended)
        # Under `hangless run`, a launcher publishes such a failure, and may know the culprit.
        reports_undiagnosed = not self._job.launcher_speaks
        failed, verdict = run_post_mortem(
            job, self.diagnoser, spans_hosts=True, reports_undiagnosed=reports_undiagnosed
        )
        self._send_commands()  # The warnings about the job's last calls.
        return wire.JobEnded(failed or bool(verdicts), verdict, ended)

    def _forget_finished_groups(self, job: JobSnapshot) -> None:
        if finished := finished_groups(job.ranks):
            self._digests.forget(finished)
            for rank in job.ranks:
                keys = finished.intersection(group.key for group in rank.groups)
                self._pending[self._host_of(rank.rank)].forget.update(keys)

    def _doubtful_group_names(self, job: JobSnapshot) -> frozenset[str]:
        """The numbered groups on whose members the ranks may disagree.

        A group is doubtful if its name has two keys, or if it is still being created. The earliest are
        preferred, since one disagreement puts the numbers of all later groups out of step.
        """
        key_of_name: dict[str, str] = {}
        names = set()
        being_created = set()
        for rank in job.ranks:
            for group in rank.groups:
                if key_of_name.setdefault(group.name, group.key) != group.key and not group.left:
                    names.add(group.name)
            for call in rank.operations:
                if call.kind is Kind.CREATE and call.state is State.PENDING:
                    being_created.add(call.group)
        names.update(name for name, key in key_of_name.items() if key in being_created)
        ordered = sorted(filter(str.isdecimal, names), key=lambda name: (len(name), name))
        return frozenset(ordered[: max(2, _MAX_DETAILED_RECORDS // self._world_size)])

    def _host_of(self, rank: int) -> str:
        """The id of a rank's host, or of this host if nobody knows the rank."""
        return self._table.host_of.get(rank) or self._round.unlisted_ranks.get(rank) or self._table.here.id

    def _has_stacks(self, ranks: Collection[int]) -> bool:
        """Asks for those stacks that are not recent and can be had. Returns True if there are none."""
        round = self._round
        is_ready = True
        for rank in ranks:
            host = self._table.host_of.get(rank) or round.unlisted_ranks.get(rank)
            number, began_at = self._stacks_from.get(rank, (-1, -math.inf))
            # However long rounds take, stacks must last for the one that adds the history.
            is_from_previous_round = self.needs_details and number == round.number - 1
            is_recent = round.began_at < began_at + MAX_STACK_AGE or is_from_previous_round
            if host in round.answered and host not in self._table.final_snapshots and not is_recent:
                self._pending[host].inspect.append(rank)
                self.awaits_stacks = True
                is_ready = False
        return is_ready

    def _ask_watchdogs(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._pending[self._host_of(rank)].sample.append(rank)

    def _release_stopped(self, ranks: Sequence[int], seconds: float) -> None:
        self._stop = wire.Stop(to_ranges(ranks), max(seconds, 0.0), self.diagnoser.stop_verdict)

    def _send_commands(self, is_near_timeout: bool = False, timeout_at: float | None = None) -> None:
        # A host that was late for the round may get no second chance: this monitor may end with its ranks.
        late = (host for host in self._round.awaited if not self._table.is_gone(host))
        for host in {*self._round.answered, *late, *self._table.final_snapshots}:
            pending = self._pending.get(host) or _PendingCommands()
            commands = wire.Commands(
                dead=self._dead,
                failures=tuple(pending.failures),
                inspect=tuple(pending.inspect),
                logs=tuple(pending.logs),
                forget=frozenset(pending.forget),
                timeout_is_near=is_near_timeout,
                timeout_at=timeout_at,
                trace=tuple(pending.trace),
                sample=tuple(pending.sample),
                stop=self._stop,
            )
            if commands != wire.Commands():
                self._call(self._table.hosts[host], commands)
        self._pending.clear()
        self._stop = None
        self._dead = ()

    def _publish(self, job: JobSnapshot, event: Event) -> None:
        """Publishes here, unless the event is a verdict and only other hosts still have ranks.

        A scheduler kills a monitor, and so its hook, as soon as the last rank of its host has ended.
        """
        living = (rank.rank for rank in job.ranks if not (rank.death or rank.left or rank.silence))
        hosts = dict.fromkeys(map(self._host_of, living)) if event.kind is EventKind.VERDICT else {}
        others = [host for host in hosts if host in self._round.answered]
        if self._table.here.id in hosts or not others:
            self._publish_here(event)
        else:
            self._call(self._table.hosts[others[0]], wire.Commands(events=(event,)))

    # The methods of `VerdictSink`.

    def notify_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None:
        self._dead = to_ranges(dead)

    def deliver(self, job: JobSnapshot, failures: Sequence[GroupFailure]) -> None:
        """Gives each host the part of each failure that concerns it, until its snapshots show it has it.

        The first few new verdicts also go to the hosts that they do not concern, which print them.
        """
        failure_of_group = {key: index for index, failure in enumerate(failures) for key in failure.completed}
        new = [index for index, failure in enumerate(failures) if failure.verdict not in self._announced]
        broadcast = new[:_MAX_BROADCAST_VERDICTS]
        self._announced.update(failure.verdict for failure in failures)
        # Each host is told of the job's first waiting rank, and of its own.
        waiting_on_host: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index, failure in enumerate(failures):
            for rank in failure.waiting[1:]:
                waiting_on_host[index, self._host_of(rank)].append(rank)
        for host, keys in self._open_groups_by_host(job).items():
            parts: dict[int, dict[str, int]] = {index: {} for index in broadcast}
            for key in keys & failure_of_group.keys():
                index = failure_of_group[key]
                parts.setdefault(index, {})[key] = failures[index].completed[key]
            for index, completed in parts.items():
                failure = failures[index]
                waiting = (*failure.waiting[:1], *waiting_on_host.get((index, host), ()))
                self._pending[host].failures.append(replace(failure, completed=completed, waiting=waiting))

    def _open_groups_by_host(self, job: JobSnapshot) -> dict[str, set[str]]:
        """For every host, the groups that a living rank there has neither left nor had a verdict on."""
        by_host: dict[str, set[str]] = defaultdict(set)
        for rank in job.ranks:
            keys = by_host[self._host_of(rank.rank)]
            if not rank.death:
                keys.update([group.key for group in rank.groups if not group.left and not group.verdict])
        return by_host

    def request_traces(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self._pending[self._host_of(rank)].trace.append(rank)
        self.awaits_stacks = True

    def log(self, rank: int, text: str) -> None:
        self._pending[self._host_of(rank)].logs.append((rank, text))

"""Measures what a verdict costs the coordinator in a simulated job of 16,384 ranks, and in a tenth of it.

    python benchmarks/scale.py [--hosts 2048]

The ranks are made up, and messages go through memory instead of sockets. All else is the monitors' own code.

The time is the coordinator's processor time from the news to the last command, plus that of the slowest
other host in each round. The report is written afterwards. Stacks that hosts collect in advance add nothing
to this time, and any others cost a second round. The memory is the whole process's peak, made-up ranks
included.
"""

from __future__ import annotations

import argparse
import functools
import gc
import multiprocessing
import resource
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import JobInfo
from hangless.monitor.cluster._coordinator import Coordinator, collect_garbage_less_often
from hangless.monitor.cluster._gather import Gather
from hangless.monitor.cluster._stack_prefetch import MIN_WIDE_JOB_RANKS, StackPrefetch
from hangless.monitor.net import _messages as wire
from hangless.monitor.net._clocks import Offset, translate
from hangless.monitor.net._host_table import HostTable
from hangless.monitor.net._packing import Packer
from hangless.monitor.net._timing import Timing
from hangless.record._report import FILE_NAME
from hangless.record._snapshot import (
    Death,
    Frame,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Site,
    Stacks,
    State,
    Thread,
)
from hangless.record._verdict import Verdict

PER_HOST = 8
STAGES = 4  # Of the pipeline.
CULPRIT = 43
# The kinds of group that each rank is in, as indices into its `groups`.
WORLD, DATA, TENSOR, PIPELINE = range(4)
NOW = 10_000.0  # When the verdict is due, on the coordinator's clock.
UNREACHABLE_AFTER = 15.0
TIMEOUT = 600.0
STEP = Site("/home/me/train.py", 88, "step")
STACK = tuple(Frame(f"/venv/torch/nn/layer{depth}.py", depth, "forward", True) for depth in range(30))
MAIN = Thread("MainThread", (Frame(STEP.file, STEP.line, STEP.function), *STACK))

Fault = Callable[[RankSnapshot], RankSnapshot | None]
"""Turns a healthy rank into what it is once the fault has struck, or into None if its host is lost."""


@functools.cache
def membership(axis: int, members: range) -> Membership:
    name = str(axis * 100_000 + members[0])
    description = ("default_pg", "data", "tensor", "pipeline")[axis]
    return Membership(f"{name}/0/{axis:012}", name, tuple(members), description, STEP, 30.0, None, 700, 700)


def between_steps(number: int, size: int) -> RankSnapshot:
    """A healthy rank. Tensor groups fill a host, and data groups join the hosts of one pipeline stage."""
    stage = size // STAGES
    first_on_host = number - number % PER_HOST
    first_in_stage = number - number % stage
    members = (
        range(size),
        range(first_in_stage + number % PER_HOST, first_in_stage + stage, PER_HOST),
        range(first_on_host, first_on_host + PER_HOST),
        range(number % stage, size, stage),
    )
    groups = tuple(map(membership, range(4), members))
    done = tuple(
        replace(all_reduce(group, axis, 700, NOW - 900), state=State.DONE, finished_at=NOW - 899)
        for axis, group in enumerate(groups)
    )
    return RankSnapshot(number, f"node{number // PER_HOST}", 4000, True, NOW - 899, NOW, groups, done)


def all_reduce(group: Membership, id: int, seq: int, at: float) -> Operation:
    arguments = {"dtype": "bfloat16", "count": 1 << 24, "itemsize": 2, "reduce_op": "sum"}
    return Operation(
        id, group.key, seq, Kind.ALL_REDUCE, site=STEP, issued_at=at, timeout=TIMEOUT, **arguments
    )


def waiting(rank: RankSnapshot, axis: int, waited: float, **changes: object) -> RankSnapshot:
    """The rank, blocked in the next `all_reduce` of one of its groups. Its watchdog has traced the call."""
    call = all_reduce(rank.groups[axis], 4, 701, NOW - waited)
    call = replace(call, blocked_at=NOW, waited=waited, waiters=1, stack=MAIN, **changes)
    groups = tuple(replace(group, issued=701) if group.key == call.group else group for group in rank.groups)
    return replace(rank, changed_at=call.issued_at, groups=groups, operations=(*rank.operations, call))


def behind_the_culprit(rank: RankSnapshot, waited: float) -> RankSnapshot:
    """The rank, blocked by the culprit.

    The culprit's tensor group waits for it, their pipelines wait for them, and the data groups for those.
    """
    host = CULPRIT // PER_HOST
    if rank.rank // PER_HOST == host:
        return waiting(rank, TENSOR, waited)
    if rank.groups[PIPELINE].members[0] // PER_HOST == host:
        return waiting(rank, PIPELINE, waited)
    return waiting(rank, DATA, waited)


def died(rank: RankSnapshot) -> RankSnapshot:
    if rank.rank == CULPRIT:
        return replace(rank, death=Death(NOW - 1, "SIGKILL"))
    return behind_the_culprit(rank, 0.5)


def absent(rank: RankSnapshot, waited: float = TIMEOUT + 0.1) -> RankSnapshot:
    return rank if rank.rank == CULPRIT else behind_the_culprit(rank, waited)


def mismatch(rank: RankSnapshot) -> RankSnapshot:
    return waiting(rank, WORLD, 0.5, count=7 if rank.rank == CULPRIT else 1 << 24)


def deadlock(rank: RankSnapshot) -> RankSnapshot:
    return waiting(rank, TENSOR if rank.rank == CULPRIT else WORLD, 1.0)


def unreachable(rank: RankSnapshot) -> RankSnapshot | None:
    return (
        None
        if rank.rank // PER_HOST == CULPRIT // PER_HOST
        else behind_the_culprit(rank, UNREACHABLE_AFTER + 1)
    )


FAULTS: tuple[Fault, ...] = (died, absent, mismatch, deadlock, unreachable)


def skew_of(host: Host) -> float:
    """How far a host's clock is ahead of the coordinator's."""
    return int(host.id) * 37.0


class Result(NamedTuple):
    """The verdict of one simulation, and what it cost."""

    verdict: Verdict
    hosts_told: int
    rounds: int
    seconds: float
    megabytes_received: float
    peak_megabytes: float


class Simulation:
    """A coordinator, and for each host what its monitor would answer. No two hosts' clocks agree."""

    def __init__(self, hosts: int, folder: str) -> None:
        self.size = hosts * PER_HOST
        self.now = NOW - UNREACHABLE_AFTER - 2
        self.hosts = [
            Host(str(n), f"node{n}", "192.0.2.1", 1, tuple(range(n * PER_HOST, (n + 1) * PER_HOST)))
            for n in range(hosts)
        ]
        timing = Timing(UNREACHABLE_AFTER, self.size, lambda: self.now)
        table = HostTable(self.hosts[0], timing)
        for host in self.hosts:
            table.add(host)
        self.gather = Gather(table, timing, self.size, self.call)
        self.gather.set_hosts(table.order())
        self.coordinator = Coordinator(JobInfo("simulated", self.size, None, folder), table, self.call)
        self.sent: deque[tuple[Host, bytes]] = deque()
        self.ranks: dict[str, list[RankSnapshot]] = {host.id: [] for host in self.hosts}
        self.inspected: dict[str, tuple[int, ...]] = {}
        self.verdicts: dict[str, list[Verdict]] = {}
        self.prefetch = {host.id: StackPrefetch() for host in self.hosts}
        self.packer = Packer()
        self.reset_counters()

    def reset_counters(self) -> None:
        self.seconds_on_hosts = 0.0
        self.seconds_on_slowest_hosts = 0.0
        self.bytes_received = 0

    def call(self, host: Host, message: wire.Call) -> None:
        self.sent.append((host, wire.encode(message)))

    def inject(self, fault: Fault) -> None:
        """Sets the state of all ranks. A host that is left without ranks no longer answers."""
        for host in self.hosts:
            ranks = [fault(between_steps(rank, self.size)) for rank in host.ranks]
            skew = Offset(skew_of(host), skew_of(host))
            self.ranks[host.id] = [translate(rank, skew) for rank in ranks if rank]
            if not self.ranks[host.id]:
                del self.ranks[host.id]

    def answer(self, host: Host, data: bytes) -> wire.Answer | None:
        """Does what that host's agent would do with a call."""
        now = self.now + skew_of(host)
        match wire.decode_call(data, self.size):
            case wire.Heartbeat(sent_at=sent_at):
                return wire.HeartbeatReply(host, sent_at, now)
            case wire.SnapshotRequest(round, offset, _, detailed_groups):
                ranks = self.ranks[host.id]
                inspected = self.inspected.pop(host.id, ())
                if self.size >= MIN_WIDE_JOB_RANKS:
                    prefetch = self.prefetch[host.id]
                    inspected += tuple(prefetch.take_suspects(ranks) if now >= prefetch.due_at else ())
                    inspected += tuple(prefetch.newly_blocked(ranks))
                stacks = Stacks(now, (MAIN,), complete=True)
                ranks[:] = [replace(r, stacks=stacks) if r.rank in inspected else r for r in ranks]
                packed = self.packer.pack((translate(rank, offset) for rank in ranks), detailed_groups)
                return wire.SnapshotReply(round, now, packed, inspected=inspected)
            case wire.Commands(failures=failures, inspect=inspect, timeout_at=timeout_at):
                self.inspected[host.id] = inspect
                if timeout_at is not None:
                    self.prefetch[host.id].expect_timeout(timeout_at + skew_of(host), self.ranks[host.id])
                for failure in failures:
                    self.verdicts.setdefault(host.id, []).append(failure.verdict)
        return None

    def exchange(self) -> None:
        """Delivers the calls that have been sent, and their answers."""
        slowest = 0.0
        while self.sent:
            host, data = self.sent.popleft()
            began = time.thread_time()
            answer = self.answer(host, data) if host.id in self.ranks else None
            data = wire.encode(answer) if answer else b""
            del answer
            took = time.thread_time() - began
            self.seconds_on_hosts += took
            slowest = max(slowest, took)
            self.bytes_received += len(data)
            match wire.decode_answer(data, self.size) if data else None:
                case wire.HeartbeatReply() as reply:
                    self.gather.on_heartbeat_reply(host.id, reply)
                case wire.SnapshotReply() as reply:
                    self.gather.on_snapshot_reply(host.id, reply)
        self.seconds_on_slowest_hosts += slowest

    def heartbeat(self) -> None:
        """Lets a second pass, and sends every host a heartbeat."""
        self.now += 1.0
        self.gather.send_heartbeats(self.gather.contacts, is_coordinator=True, may_be_late=False)
        self.exchange()

    def round(self) -> None:
        """Gathers snapshots, diagnoses them, and delivers the commands."""
        self.gather.begin_round(self.coordinator.history, self.coordinator.detailed_groups)
        self.exchange()
        finished = self.gather.finish_round()
        assert finished
        self.coordinator.diagnose(*finished)
        self.exchange()


def simulate(fault: Fault, hosts: int) -> Result:
    """Injects a fault, and runs rounds until there is a verdict."""
    with tempfile.TemporaryDirectory() as folder:
        job = Simulation(hosts, folder)
        job.heartbeat()
        if fault is absent:  # The coordinator has been looking at this stall for minutes.
            job.inject(functools.partial(absent, waited=TIMEOUT - (NOW - job.now)))
            job.round()
            gc.collect()
        job.inject(fault)
        while job.now < NOW:
            job.heartbeat()
        job.reset_counters()
        rounds = 0
        began = time.thread_time()
        while not job.verdicts:
            rounds += 1
            assert rounds < 5, "no verdict"
            job.round()
        seconds = time.thread_time() - began - job.seconds_on_hosts + job.seconds_on_slowest_hosts
        job.coordinator.run_deferred_work()
        assert Path(folder, FILE_NAME).exists()
    [verdict] = {verdict for told in job.verdicts.values() for verdict in told}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return Result(verdict, len(job.verdicts), rounds, seconds, job.bytes_received / 1e6, peak)


def simulate_as_a_monitor(fault: Fault, hosts: int) -> Result:
    """Simulates with a monitor's setting of the garbage collector, which lasts for the process."""
    collect_garbage_less_often(hosts * PER_HOST)
    return simulate(fault, hosts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2048)
    max_hosts = parser.parse_args().hosts
    print("fault          ranks  rounds  seconds  µs a rank  MB received  peak MB  lines  first line")
    for fault in FAULTS:
        for hosts in (max_hosts // 10 // STAGES * STAGES, max_hosts // STAGES * STAGES):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(simulate_as_a_monitor, fault, hosts).result()
            lines = result.verdict.message.splitlines()
            ranks = hosts * PER_HOST
            print(
                f"{fault.__name__:12} {ranks:7} {result.rounds:7} {result.seconds:8.2f} "
                f"{result.seconds / ranks * 1e6:10.0f} {result.megabytes_received:12.1f} "
                f"{result.peak_megabytes:8.0f} {len(lines):6}  {lines[0]}"
            )


if __name__ == "__main__":
    main()

"""What a verdict costs the hub in a simulated job of 16,384 ranks on 2,048 hosts, and in a tenth of it.

    python benchmarks/scale.py [--hosts 2048]

The ranks are made up, and messages go through memory instead of sockets. All else is the monitors' own code.
The time is the hub's processor time from the news to the last order, plus that of the slowest other host in
each round. The report is written afterwards. The memory is the whole process's peak, made-up ranks included.
Hosts take the stacks that they foresee to be needed at no cost in this time; any others cost a second round.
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
from hangless.monitor.cluster._stack_prefetch import WIDE, StackPrefetch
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

PER_HOST, STAGES = 8, 4
CULPRIT = 43
WORLD, DATA, TENSOR, PIPELINE = range(4)
NOW, LIMIT, TIMEOUT = 10_000.0, 15.0, 600.0
STEP = Site("/home/me/train.py", 88, "step")
STACK = tuple(Frame(f"/venv/torch/nn/layer{depth}.py", depth, "forward", True) for depth in range(30))
MAIN = Thread("MainThread", (Frame(STEP.file, STEP.line, STEP.function), *STACK))

Fault = Callable[[RankSnapshot], RankSnapshot | None]


@functools.cache
def view(axis: int, members: range) -> Membership:
    name = str(axis * 100_000 + members[0])
    description = ("default_pg", "data", "tensor", "pipeline")[axis]
    return Membership(f"{name}/0/{axis:012}", name, tuple(members), description, STEP, 30.0, None, 700, 700)


def between_steps(number: int, size: int) -> RankSnapshot:
    """Tensor groups fill a host, and data groups join the hosts of one pipeline stage."""
    stage, first_on_host = size // STAGES, number - number % PER_HOST
    first_in_stage = number - number % stage
    lists = (
        range(size),
        range(first_in_stage + number % PER_HOST, first_in_stage + stage, PER_HOST),
        range(first_on_host, first_on_host + PER_HOST),
        range(number % stage, size, stage),
    )
    views = tuple(map(view, range(4), lists))
    done = tuple(
        replace(all_reduce(view, axis, 700, NOW - 900), state=State.DONE, finished_at=NOW - 899)
        for axis, view in enumerate(views)
    )
    return RankSnapshot(number, f"node{number // PER_HOST}", 4000, True, NOW - 899, NOW, views, done)


def all_reduce(view: Membership, id: int, seq: int, at: float) -> Operation:
    arguments = {"dtype": "bfloat16", "count": 1 << 24, "itemsize": 2, "reduce_op": "sum"}
    return Operation(
        id, view.key, seq, Kind.ALL_REDUCE, site=STEP, issued_at=at, timeout=TIMEOUT, **arguments
    )


def waiting(rank: RankSnapshot, axis: int, waited: float, **changes: object) -> RankSnapshot:
    call = all_reduce(rank.groups[axis], 4, 701, NOW - waited)
    call = replace(call, blocked_at=NOW, waited=waited, waiters=1, **changes)
    views = tuple(replace(view, issued=701) if view.key == call.group else view for view in rank.groups)
    return replace(rank, changed_at=call.issued_at, groups=views, operations=(*rank.operations, call))


def behind_the_culprit(rank: RankSnapshot, waited: float) -> RankSnapshot:
    """Its tensor group waits for it, their pipelines for them, and the data groups for those."""
    host = CULPRIT // PER_HOST
    in_pipeline = rank.groups[PIPELINE].members[0] // PER_HOST == host
    return waiting(
        rank, TENSOR if rank.rank // PER_HOST == host else PIPELINE if in_pipeline else DATA, waited
    )


def died(rank: RankSnapshot) -> RankSnapshot:
    return (
        replace(rank, death=Death(NOW - 1, "SIGKILL"))
        if rank.rank == CULPRIT
        else behind_the_culprit(rank, 0.5)
    )


def absent(rank: RankSnapshot, waited: float = TIMEOUT + 0.1) -> RankSnapshot:
    return rank if rank.rank == CULPRIT else behind_the_culprit(rank, waited)


def mismatch(rank: RankSnapshot) -> RankSnapshot:
    return waiting(rank, WORLD, 0.5, count=7 if rank.rank == CULPRIT else 1 << 24)


def deadlock(rank: RankSnapshot) -> RankSnapshot:
    return waiting(rank, TENSOR if rank.rank == CULPRIT else WORLD, 1.0)


def unreachable(rank: RankSnapshot) -> RankSnapshot | None:
    return None if rank.rank // PER_HOST == CULPRIT // PER_HOST else behind_the_culprit(rank, LIMIT + 1)


FAULTS: tuple[Fault, ...] = (died, absent, mismatch, deadlock, unreachable)


def skew_of(host: Host) -> float:
    return int(host.id) * 37.0


class Result(NamedTuple):
    verdict: Verdict
    hosts_told: int
    rounds: int
    seconds: float
    megabytes_received: float
    peak_megabytes: float


class Simulation:
    """A hub, and for each host what its monitor would answer. No two hosts' clocks agree."""

    def __init__(self, hosts: int, folder: str) -> None:
        self.size, self.now = hosts * PER_HOST, NOW - LIMIT - 2
        self.hosts = [
            Host(str(n), f"node{n}", "192.0.2.1", 1, tuple(range(n * PER_HOST, (n + 1) * PER_HOST)))
            for n in range(hosts)
        ]
        pace = Timing(LIMIT, self.size, lambda: self.now)
        roster = HostTable(self.hosts[0], pace)
        for host in self.hosts:
            roster.add(host)
        self.survey = Gather(roster, pace, self.size, self.call)
        self.survey.cover(roster.order())
        self.hub = Coordinator(JobInfo("simulated", self.size, None, folder), roster, self.call)
        self.sent: deque[tuple[Host, bytes]] = deque()
        self.ranks: dict[str, list[RankSnapshot]] = {host.id: [] for host in self.hosts}
        self.inspected: dict[str, tuple[int, ...]] = {}
        self.verdicts: dict[str, list[Verdict]] = {}
        self.foresight = {host.id: StackPrefetch() for host in self.hosts}
        self.packer = Packer()
        self.seconds_elsewhere = self.slowest_hosts = self.received = 0.0

    def call(self, host: Host, message: wire.Call) -> None:
        self.sent.append((host, wire.encode(message)))

    def strike(self, fault: Fault) -> None:
        for host in self.hosts:
            ranks = [fault(between_steps(rank, self.size)) for rank in host.ranks]
            skew = Offset(skew_of(host), skew_of(host))
            self.ranks[host.id] = [translate(rank, skew) for rank in ranks if rank]
            if not self.ranks[host.id]:
                del self.ranks[host.id]

    def answer(self, host: Host, data: bytes) -> wire.Answer | None:
        now = self.now + skew_of(host)
        match wire.decode_call(data, self.size):
            case wire.Heartbeat(sent_at=sent_at):
                return wire.HeartbeatReply(host, sent_at, now)
            case wire.SnapshotRequest(round, offset, _, names):
                ranks, inspected = self.ranks[host.id], self.inspected.pop(host.id, ())
                if self.size >= WIDE:
                    foresight = self.foresight[host.id]
                    inspected += tuple(foresight.suspects(ranks) if now >= foresight.due_at else ())
                    inspected += tuple(foresight.newly_blocked(ranks))
                stacks = Stacks(now, (MAIN,), complete=True)
                ranks[:] = [replace(r, stacks=stacks) if r.rank in inspected else r for r in ranks]
                packed = self.packer.pack((translate(rank, offset) for rank in ranks), names)
                return wire.SnapshotReply(round, now, packed, inspected=inspected)
            case wire.Commands(rulings=rulings, inspect=inspect, timeout_at=timeout_at):
                self.inspected[host.id] = inspect
                if timeout_at is not None:
                    self.foresight[host.id].expect_timeout(timeout_at + skew_of(host), self.ranks[host.id])
                for ruling in rulings:
                    self.verdicts.setdefault(host.id, []).append(ruling.verdict)
        return None

    def exchange(self) -> None:
        slowest = 0.0
        while self.sent:
            host, data = self.sent.popleft()
            began = time.thread_time()
            answer = self.answer(host, data) if host.id in self.ranks else None
            data = wire.encode(answer) if answer else b""
            del answer
            took = time.thread_time() - began
            self.seconds_elsewhere, slowest = self.seconds_elsewhere + took, max(slowest, took)
            self.received += len(data)
            match wire.decode_answer(data, self.size) if data else None:
                case wire.HeartbeatReply() as echo:
                    self.survey.on_echo(host.id, echo)
                case wire.SnapshotReply() as sample:
                    self.survey.on_sample(host.id, sample)
        self.slowest_hosts += slowest

    def beat(self) -> None:
        self.now += 1.0
        self.survey.beat(self.survey.contacts, is_hub=True, may_be_late=False)
        self.exchange()

    def round(self) -> None:
        self.survey.begin_round(self.hub.history, self.hub.names)
        self.exchange()
        finished = self.survey.finish_round()
        assert finished
        self.hub.consider(*finished)
        self.exchange()


def simulate(fault: Fault, hosts: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        job = Simulation(hosts, folder)
        job.beat()
        if fault is absent:  # The hub has been looking at this stall for minutes.
            job.strike(functools.partial(absent, waited=TIMEOUT - (NOW - job.now)))
            job.round()
            gc.collect()
        job.strike(fault)
        while job.now < NOW:
            job.beat()
        job.seconds_elsewhere = job.slowest_hosts = job.received = rounds = 0
        began = time.thread_time()
        while not job.verdicts:
            rounds += 1
            assert rounds < 5, "no verdict"
            job.round()
        seconds = time.thread_time() - began - job.seconds_elsewhere + job.slowest_hosts
        job.hub.catch_up()
        assert Path(folder, FILE_NAME).exists()
    [verdict] = {verdict for told in job.verdicts.values() for verdict in told}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return Result(verdict, len(job.verdicts), rounds, seconds, job.received / 1e6, peak)


def simulate_as_a_monitor(fault: Fault, hosts: int) -> Result:
    collect_garbage_less_often(hosts * PER_HOST)
    return simulate(fault, hosts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hosts", type=int, default=2048)
    most = parser.parse_args().hosts
    print("fault          ranks  rounds  seconds  µs a rank  MB received  peak MB  lines  first line")
    for fault in FAULTS:
        for hosts in (most // 10 // STAGES * STAGES, most // STAGES * STAGES):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(simulate_as_a_monitor, fault, hosts).result()
            lines, ranks = result.verdict.message.splitlines(), hosts * PER_HOST
            print(
                f"{fault.__name__:12} {ranks:7} {result.rounds:7} {result.seconds:8.2f} "
                f"{result.seconds / ranks * 1e6:10.0f} {result.megabytes_received:12.1f} "
                f"{result.peak_megabytes:8.0f} {len(lines):6}  {lines[0]}"
            )


if __name__ == "__main__":
    main()

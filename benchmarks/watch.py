"""Watch mode on stock Gloo: what it adds to a call and to a DDP step, and how soon a verdict comes.

The hosts are made up with HANGLESS_HOST_ID and talk over loopback, so no figure includes a real network.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TextIO

import psutil
import torch
import torch.distributed as dist
from training import WARM_UP, stepper, with_ddp

from hangless._options import WATCH
from hangless.cli._terminal import duration
from hangless.cli.bench._jobs import rank_failure, run_job, scratch_folder, start_job
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._monitors import JOB_MARK_VARIABLE, await_monitor, find_monitors
from hangless.cli.bench._signals import send_signal
from hangless.cli.demo._faults import FAULTS, WORLD_SIZE, fill_recorder
from hangless.cli.demo._play import play_watched
from hangless.cli.demo._scoring import is_report_right
from hangless.system._threads import is_ours
from hangless.testing.processes._launch import Ranks, preload

RANKS = 2
RECORDER_ENTRIES = 2000
CALL_TARGET = 2e-6
STEP_TARGET = 0.005
STRAGGLER_DELAY = 1.0
# Beside a straggler, the first waits are all read. The benchmark shows the state after those.
SLOW_WARM_UP = 12
GROUP_TIMEOUT = 3.0
# Seconds from the fault. Where only the timeout shows the fault, they come on top of it.
VERDICT_TARGETS = {
    **dict.fromkeys(("killed", "exits", "raises"), 0.5),
    **dict.fromkeys(("wrong-collective", "wrong-size", "wait-cycle"), 2.0),
    **dict.fromkeys(("asleep", "stopped"), 1.0),
}
# A job that has not begun, or ended its turn, after this long has failed.
TURN_TIMEOUT = 120.0


def median_and_interval(values: Sequence[float], show: Callable[[float], str]) -> str:
    """The median and its 95% confidence interval, which assumes no distribution and needs six values."""
    ordered = sorted(values)
    count = len(ordered)
    median = show(statistics.median(ordered))
    if count < 6:
        return f"{median} (too few for an interval)"
    # How many values lie below the true median is binomial. This is its normal approximation.
    outside = max(math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2), 0)
    return f"{median} ({show(ordered[outside])} to {show(ordered[-1 - outside])})"


def join(rank: int, world_size: int, init_method: str, *, is_watched: bool) -> psutil.Process | None:
    """Makes the default group on stock Gloo and fills the recorder. Returns the monitor, if there is one."""
    os.environ[WATCH] = str(int(is_watched))
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    fill_recorder(dist.group.WORLD, RECORDER_ENTRIES)
    return await_monitor() if is_watched else None


def background_seconds(monitor: psutil.Process | None) -> Counter[str]:
    """The CPU time so far of each of hangless's threads in this rank, and of the monitor."""
    seconds: Counter[str] = Counter()
    for thread in filter(is_ours, threading.enumerate()):
        role = thread.name.removeprefix("hangless-")
        if role in ("sampler", "watchdog"):  # The others sleep, or end after the start.
            seconds[role] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    if monitor:
        # The clock that `clock_getcpuclockid` gives, which Python lacks. psutil counts in steps of 10 ms.
        seconds["monitor"] = time.clock_gettime(~monitor.pid << 3 | 2)
    return seconds


# One call


class CallTimes(NamedTuple):
    seconds: dict[str, list[float]]
    """For each way to make the call, the calling thread's CPU time in each round."""
    background: Counter[str]
    """CPU time for each call. It accrues with the time that passes, so slower calls get more of it."""
    period: float
    """The seconds from one call to the next."""


def make_call(operation: str, rank: int, *, is_wrapped: bool) -> Callable[[], None]:
    """A real call and its wait, through the wrappers or through torch's own methods."""
    methods = (dist.Work.wait, dist.ProcessGroup.send, dist.ProcessGroup.recv)
    wait, send, recv = (method if is_wrapped else method.__wrapped__ for method in methods)
    group = dist.group.WORLD
    tensors = [torch.zeros(1)]

    def all_reduce() -> None:
        wait(group.allreduce(tensors))

    def send_and_receive() -> None:
        for method in (send, recv) if rank == 0 else (recv, send):
            wait(method(group, tensors, 1 - rank, 0))

    return all_reduce if operation == "all_reduce" else send_and_receive


def alternate_calls(rank: int, world_size: int, init_method: str, operation: str, rounds: int) -> CallTimes:
    monitor = join(rank, world_size, init_method, is_watched=True)
    ways = ["stock", "control", "watched"]
    calls = {way: make_call(operation, rank, is_wrapped=way == "watched") for way in ways}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    order = random.Random(0)  # Alike on both ranks.
    dist.barrier()
    before = background_seconds(monitor)
    first_began = time.perf_counter()
    for _ in range(rounds):
        order.shuffle(ways)
        for way in ways:
            call = calls[way]
            began = time.thread_time()  # It leaves out the wait for the peer, which is most of the noise.
            call()
            seconds[way].append(time.thread_time() - began)
    used = background_seconds(monitor) - before
    count = rounds * len(ways)
    period = (time.perf_counter() - first_began) / count
    dist.destroy_process_group()
    return CallTimes(seconds, Counter({role: total / count for role, total in used.items()}), period)


def time_calls(rounds: int) -> None:
    def show(seconds: float) -> str:
        return f"{seconds * 1e6:+.2f}"

    print(f"\nCPU time that watching adds, in us ({RANKS} ranks, median of {rounds} rounds, 95% interval)")
    for operation, target in (("all_reduce", CALL_TARGET), ("one send and one recv", None)):
        seconds, background, period = run_job(alternate_calls, RANKS, operation, rounds)[0]
        added, control = (
            [ours - stock for ours, stock in zip(seconds[way], seconds["stock"], strict=True)]
            for way in ("watched", "control")
        )
        threads = background["sampler"] + background["watchdog"]
        monitor = background["monitor"] / RANKS
        total = statistics.median(added) + threads + monitor
        goal = f"; target {target * 1e6:g}{', missed' * (total > target)}" if target else ""
        stock_cost = duration(statistics.median(seconds["stock"]))
        print(f"{operation}: takes {duration(period)}, and {stock_cost} of the calling thread's CPU time")
        print(f"  {'wrappers':32}{median_and_interval(added, show)}")
        print(f"  {'sampler and watchdog':32}{show(threads)}")
        print(f"  {'monitor, for each rank':32}{show(monitor)}")
        print(f"  {'in all':32}{show(total)}{goal}")
        print(f"  {'control: stock against stock':32}{median_and_interval(control, show)}")


# A DDP step


class Turn(NamedTuple):
    """One rank's means for a step, over one turn."""

    seconds: float
    background: dict[str, float]


def train_in_turns(
    rank: int, world_size: int, init_method: str, address: str, is_watched: bool, delay: float, steps: int
) -> None:
    """Takes a turn for each line that it is sent. Rank 1 is `delay` late in each step."""
    monitor = join(rank, world_size, init_method, is_watched=is_watched)
    step = stepper(with_ddp(dist.group.WORLD), rank)
    for _ in range(WARM_UP):
        step()
    for _ in range(SLOW_WARM_UP if delay and is_watched else 0):
        time.sleep(delay * rank)
        step()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    channel = connection.makefile("rw")
    print(json.dumps(os.environ[JOB_MARK_VARIABLE]), file=channel, flush=True)
    while channel.readline():
        step()  # Not timed: the caches are cold, and every timer has run out during the stop.
        before = background_seconds(monitor)
        began = time.perf_counter()
        for _ in range(steps):
            if delay and rank == 1:
                time.sleep(delay)
            step()
        seconds = time.perf_counter() - began
        used = background_seconds(monitor) - before
        turn = Turn(seconds / steps, {role: total / steps for role, total in used.items()})
        print(json.dumps(turn), file=channel, flush=True)


class PausedJob:
    """A training job that is stopped between its turns, monitor included, so that it uses no CPU then."""

    def __init__(self, ranks: Ranks, channels: list[TextIO]) -> None:
        self.ranks = ranks
        self.channels = channels
        marks = [self.receive(channel) for channel in channels]
        self.monitors = find_monitors(marks[0])

    def receive(self, channel: TextIO) -> object:
        if line := channel.readline():
            return json.loads(line)
        deadline = time.monotonic() + 1
        codes = [process.poll(deadline) for process in self.ranks.processes]
        raise rank_failure(self.ranks, next((rank for rank, code in enumerate(codes) if code), 0))

    def pause(self) -> None:
        for monitor in self.monitors:  # First, and last to resume, so that it never sees a stopped rank.
            send_signal(monitor, signal.SIGSTOP)
        for process in self.ranks.processes:
            process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        for process in self.ranks.processes:
            process.send_signal(signal.SIGCONT)
        for monitor in self.monitors:
            send_signal(monitor, signal.SIGCONT)

    def take_turn(self) -> list[Turn]:
        self.resume()
        for channel in self.channels:
            print(file=channel, flush=True)
        turns = [Turn(*self.receive(channel)) for channel in self.channels]
        self.pause()
        # After a warning or a verdict, the job may no longer be watched.
        if output := "".join(map(self.ranks.output, range(RANKS))):
            sys.exit(f"a healthy job printed:\n{output}")
        return turns


@contextlib.contextmanager
def paused_job(is_watched: bool, delay: float, steps: int) -> Iterator[PausedJob]:
    with contextlib.ExitStack() as stack:
        address = str(stack.enter_context(scratch_folder()) / "turns")
        listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        listener.settimeout(TURN_TIMEOUT)
        ranks = stack.enter_context(start_job(train_in_turns, RANKS, address, is_watched, delay, steps))
        channels = []
        for _ in range(RANKS):
            connection = stack.enter_context(listener.accept()[0])
            connection.settimeout(TURN_TIMEOUT)
            channels.append(stack.enter_context(connection.makefile("rw")))
        job = PausedJob(ranks, channels)
        stack.callback(job.resume)  # A stopped monitor would not exit.
        job.pause()
        yield job


def time_steps(title: str, delay: float, steps: int, pairs: int) -> None:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    used: list[list[dict[str, float]]] = []
    # New jobs for each ratio, since two starts of even the same job differ in speed.
    for pair in range(pairs):
        order = (False, True) if pair % 2 else (True, False)
        turns: dict[bool, list[list[Turn]]] = {False: [], True: []}
        with contextlib.ExitStack() as stack:
            jobs = {watched: stack.enter_context(paused_job(watched, delay, steps)) for watched in order}
            for watched in (*order, *reversed(order)):  # So that a steady drift cancels.
                turns[watched].append(jobs[watched].take_turn())
        for watched, taken in turns.items():
            seconds[watched].append(statistics.mean(rank.seconds for turn in taken for rank in turn))
        # The rank whose threads are busiest, which beside a straggler is the one that waits.
        used += [max((rank.background for rank in turn), key=thread_seconds) for turn in turns[True]]

    stock = statistics.median(seconds[False])
    ratios = [ours / theirs for ours, theirs in zip(seconds[True], seconds[False], strict=True)]
    print(f"{title}: {duration(stock)} unwatched, {duration(statistics.median(seconds[True]))} watched")
    print(f"  {'watched / unwatched':32}{median_and_interval(ratios, '{:.4f}'.format)}")
    total = 0.0
    for role in ("sampler", "watchdog", "monitor"):
        mean = statistics.mean(each.get(role, 0.0) for each in used)
        mean /= RANKS if role == "monitor" else 1  # The ranks of a host share it.
        total += mean
        print(f"  {f'CPU time of the {role}':32}{mean / stock:.3%} of a step ({duration(mean)})")
    missed = ", missed" * (total / stock > STEP_TARGET)
    print(f"  {'CPU time of a rank, in all':32}{total / stock:.3%}; target {STEP_TARGET:.1%}{missed}")


def thread_seconds(background: dict[str, float]) -> float:
    return background.get("sampler", 0.0) + background.get("watchdog", 0.0)


# From a fault to its verdict


def time_verdicts(plays: int) -> None:
    print(
        f"\nFrom a fault to report.json ({WORLD_SIZE} ranks, timeout {GROUP_TIMEOUT:g} s, median of {plays})"
    )
    print(
        f"{'fault':18}{'cause':10}{'target':>7}{'one host':>11}{'at most':>9}{'two hosts':>12}{'at most':>9}"
    )
    for name, target_seconds in VERDICT_TARGETS.items():
        fault = replace(FAULTS[name], target_seconds=target_seconds)
        target = fault.target(GROUP_TIMEOUT)
        cells = ""
        is_missed = False
        for on_another_host, width in ((False, 11), (True, 12)):
            seconds = []
            for _ in range(plays):
                placed = replace(fault, on_another_host=on_another_host)
                reported = play_watched(placed, GROUP_TIMEOUT, earlier_calls=RECORDER_ENTRIES)
                if not (reported and is_report_right(fault, reported)):
                    found = reported.verdict if reported else "no report"
                    sys.exit(f"a wrong verdict on {name}{' across hosts' * on_another_host}: {found}")
                seconds.append(reported.seconds)
            is_missed |= statistics.median(seconds) > target
            cells += f"{duration(statistics.median(seconds)):>{width}}{duration(max(seconds)):>9}"
        print(f"{name:18}{fault.cause:10}{duration(target):>7}{cells}{'   missed' * is_missed}")


def main() -> None:
    parts = ("calls", "steps", "verdicts")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3000, help="of each call")
    parser.add_argument("--pairs", type=int, default=6, help="of a watched and an unwatched training job")
    parser.add_argument("--plays", type=int, default=3, help="of each fault")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    preload("torch._dynamo", "training", "hangless.c10d._watching")  # Each rank would import them.
    print(f"{describe_machine()}\nStock Gloo, with {RECORDER_ENTRIES} entries in the Flight Recorder")
    if "calls" in options.only:
        time_calls(options.rounds)
    if "steps" in options.only:
        print(f"\nA DDP step ({RANKS} ranks, median of {options.pairs} pairs of jobs, 95% interval)")
        time_steps("No straggler", 0, 6, options.pairs)
        time_steps(f"One rank {STRAGGLER_DELAY:g} s late", STRAGGLER_DELAY, 2, options.pairs)
    if "verdicts" in options.only:
        time_verdicts(options.plays)


if __name__ == "__main__":
    main()

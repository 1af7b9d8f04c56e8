"""Across hosts, beside stock Gloo in the same processes: all-reduce, and the time to name a remote death.

The hosts are made up with HANGLESS_HOST_ID and talk over loopback, so no figure includes a real network.
"""

import argparse
import statistics
import sys
from dataclasses import replace

from hangless.cli._terminal import duration
from hangless.cli.bench._jobs import BACKENDS
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._sizes import format_size
from hangless.cli.bench._speed import Effort, Trial, time_operation
from hangless.cli.demo._faults import FAULTS
from hangless.cli.demo._play import play
from hangless.cli.demo._scoring import is_right, score

KIB, MIB = 2**10, 2**20
SIZES = (8, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)
HOSTS = 2
DEATH_WITHIN = 0.5


def target(ranks_per_host: int, size: int) -> float | None:
    """The least that Gloo's time over ours should be."""
    if ranks_per_host > 1:
        return 1.5 if size >= MIB else None
    return 1 / 1.1 if size >= MIB else 1 / 1.3 if size <= 4 * KIB else None


def time_all_reduce(ranks_per_host: int, effort: Effort) -> None:
    print(f"\nall_reduce, {HOSTS} hosts x {ranks_per_host} (slowest rank, median of {effort.rounds} rounds)")
    print(f"{'size':>8}{'Gloo':>11}{'hangless':>11}{'Gloo / ours':>13}   target")
    trial = Trial("all_reduce", ["float32"], SIZES, effort, hosts=HOSTS)
    for timing in time_operation(trial, HOSTS * ranks_per_host):
        if timing.wrong:
            sys.exit(f"a wrong result from {timing.wrong} at {format_size(timing.bytes)}")
        ratio, least = timing.speedup["gloo"], target(ranks_per_host, timing.bytes)
        goal = f"{least:.2f}x or more{'' if ratio >= least else ', missed'}" if least else "-"
        times = "".join(f"{duration(timing.seconds[backend]):>11}" for backend in BACKENDS)
        print(f"{format_size(timing.bytes):>8}{times}{ratio:>12.2f}x   {goal}")


def time_remote_death(runs: int) -> None:
    fault = replace(FAULTS["killed"], on_another_host=True)
    seconds: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    named = dict.fromkeys(BACKENDS, 0)
    for _ in range(runs):
        for backend in BACKENDS:
            result = score(fault, play(fault, backend, 5))
            if backend == "hangless" and not is_right(fault, result):
                sys.exit(f"a wrong verdict: {result}")
            seconds[backend].append(float("inf") if result.seconds is None else result.seconds)
            named[backend] += result.named
    print(f"\nFrom SIGKILL on one host to the last exception on the other (median of {runs})")
    for backend in BACKENDS:
        median, longest = statistics.median(seconds[backend]), max(seconds[backend])
        goal = f"; target {duration(DEATH_WITHIN)}{', missed' * (median > DEATH_WITHIN)}"
        print(
            f"{backend:>8}: {duration(median)}, at most {duration(longest)}; rank named in {named[backend]} "
            f"of {runs}{goal * (backend == 'hangless')}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few, short rounds, for rough figures")
    quick = parser.parse_args().quick
    print(describe_machine())
    for ranks_per_host in (2, 1):
        time_all_reduce(ranks_per_host, Effort(3, 0.01) if quick else Effort(15, 0.1))
    time_remote_death(1 if quick else 7)


if __name__ == "__main__":
    main()

"""What the snapshots of `hangless.steps` cost a loop, beside what `async_save` costs it.

The speed of a machine drifts by more than snapshots cost, so two runs cannot be compared.
Each loop therefore measures the time inside the iterator's `next`, where snapshots are taken.
To that comes the time by which the step after a snapshot is slower than the others.
"""

import argparse
import itertools
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from recovery_jobs.journal import RANKS
from recovery_jobs.processes import JobError, launcher_options, new_job
from recovery_jobs.timings import FIRST_SNAPSHOTS, Lap, steady_laps

from hangless.cli._terminal import duration
from hangless.cli.bench._machine import describe_machine

BENCHMARKS = Path(__file__).resolve().parent
WORKLOADS = {
    "large": ("large", "Adam"),
    "transformer-sgd": ("transformer", "SGD"),
    "transformer-adam": ("transformer", "Adam"),
}
# For a job's start, its first attempt, its loop on `range` and its calls of `async_save`.
SECONDS_BESIDE_THE_LOOP = 180


@dataclass(frozen=True)
class Times:
    """One job's times. Each is that of the slowest rank."""

    state_bytes: int
    first_snapshots: list[float]
    plain: list[Lap]
    laps: list[Lap]
    saves: dict[str, list[float]]


def slowest(laps_of_ranks: list[list[list]]) -> list[Lap]:
    return [Lap(*map(max, *laps)) for laps in zip(*laps_of_ranks, strict=True)]


def run(workload: str, limit: float) -> Times:
    with new_job(limit + SECONDS_BESIDE_THE_LOOP) as job:
        launcher = sys.executable, "-m", "hangless", "run", *launcher_options(RANKS), "--max-restarts", 1
        script = BENCHMARKS / "recovery_jobs" / "timed_loop.py", job.folder, *WORKLOADS[workload], limit
        process = job.start(*launcher, *script, PYTHONPATH=BENCHMARKS)
        (job.folder / "launcher.pid").write_text(str(process.pid))
        job.wait(process)
        ranks, first = (
            [json.loads((job.folder / f"{name}{rank}.json").read_text()) for rank in range(RANKS)]
            for name in ("rank", "first")
        )
    plain, laps = (slowest([rank[loop] for rank in ranks]) for loop in ("plain", "laps"))
    saves = {name: list(map(max, *(rank["saves"][name] for rank in ranks))) for name in ranks[0]["saves"]}
    return Times(ranks[0]["bytes"], list(map(max, *first)), plain, laps, saves)


def share_in_next(laps: list[Lap]) -> float:
    """The time inside `next`, as a share of the time in the steps, which is all that `range` would take."""
    return sum(lap.in_next for lap in laps) / sum(lap.in_step for lap in laps)


def launcher_share(laps: list[Lap]) -> float:
    return sum(lap.launcher_cpu for lap in laps) / sum(lap.seconds for lap in laps)


def median_step(laps: list[Lap]) -> float:
    return statistics.median(lap.in_step for lap in laps)


def extra_after_snapshot(laps: list[Lap]) -> float | None:
    """How much slower the step after a snapshot is than the one before it, so that drift cancels out."""
    pairs = itertools.pairwise(laps)
    extras = [new.in_step - old.in_step for old, new in pairs if new.has_snapshot and not old.has_snapshot]
    return statistics.median(extras) if extras else None


def show(label: str, value: str) -> None:
    print(f"  {label:50}{value}", flush=True)


def print_steady_cost(times: Times, steady: list[Lap]) -> None:
    snapshots = sum(lap.has_snapshot for lap in steady)
    seconds = sum(lap.seconds for lap in steady)
    share = share_in_next(steady)
    show(
        "a step under steps, and on range",
        " and ".join(duration(median_step(each)) for each in (steady, times.plain)),
    )
    show("a snapshot every", f"{len(steady) / snapshots:.1f} steps, or {duration(seconds / snapshots)}")
    show(f"time in next, over {snapshots} snapshots", f"{share:.2%}")
    if (extra := extra_after_snapshot(steady)) is not None:
        show("the step after a snapshot, less the one before", f"{extra * 1e3:+.2f} ms")
        # A snapshot makes no step faster, so a gain is noise.
        share += max(extra, 0) * snapshots / sum(lap.in_step for lap in steady)
    show("slowdown", f"{share:.2%}")
    show(
        "the launcher's use of a core, and on range",
        " and ".join(f"{launcher_share(each):.1%}" for each in (steady, times.plain)),
    )


def print_times(workload: str, times: Times) -> None:
    print(f"\n{workload}, {times.state_bytes / 2**20:.0f} MiB of state a rank")
    snapshots = [lap.in_next for lap in times.laps if lap.has_snapshot]
    first, later = snapshots[:FIRST_SNAPSHOTS], snapshots[FIRST_SNAPSHOTS:]
    show("the first snapshots of a job", " and ".join(map(duration, times.first_snapshots)))
    show("the first snapshots after a restart", " and ".join(map(duration, first)) or "none")
    if later:
        ours = statistics.median(later)
        show(f"a later snapshot, median of {len(later)}", duration(ours))
        for name, seconds in times.saves.items():
            theirs = statistics.median(seconds)
            show(f"{name}, median of {len(seconds)}", f"{duration(theirs)}, {theirs / ours:.2f}x ours")
    whole = duration(sum(lap.seconds for lap in times.laps))
    show(f"time in next, over the whole loop of {whole}", f"{share_in_next(times.laps):.2%}")
    if steady := steady_laps(times.laps):
        print_steady_cost(times, steady)
    else:
        print("  The loop ended before its snapshots were steady. Raise --seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=180, help="the longest that one loop may run")
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n{RANKS} ranks under DDP, with the automatic interval; slowest rank")
    for workload in arguments.workloads:
        try:
            print_times(workload, run(workload, arguments.seconds))
        except JobError as error:
            sys.exit(f"{workload} FAILED: {error}")


if __name__ == "__main__":
    main()

"""Time from a fault to the end of the step that it cost, on hangless and on other ways to recover.

Each contender runs one job, which trains the same small model with DDP on two ranks.
In each round, rank 1 is killed in the middle of one step, and raises in the middle of a later one.
The training scripts are in `recovery_jobs/`.
"""

import argparse
import signal
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch.distributed as dist
from recovery_jobs.journal import RANKS, STEPS_APART, Event, Journal, Plan
from recovery_jobs.processes import LOOPBACK, Job, JobError, free_port, launcher_options, new_job

from hangless.cli._terminal import duration
from hangless.cli.bench._machine import describe_machine

SCRIPTS = Path(__file__).resolve().parent / "recovery_jobs"
FAULTS = {"kill": "killed", "raise": "raises"}
# Our fork server imports in the background at first. A real job has long been training by its first fault.
WARM_UP_STEPS = 1500
SECONDS_TO_START, SECONDS_FOR_A_FAULT = 60, 15

TORCHRUN = "-m", "torch.distributed.run"
# The ranks are then forked from the launcher, which has imported torch already.
TUNED_TORCHRUN = "--monitor-interval", 0.01, "--start-method", "fork", "--run-path"
TUNED_LIGHTHOUSE = "--heartbeat_timeout_ms", 200, "--quorum_tick_ms", 10


def run_hangless(
    job: Job, plan: Plan, python: Path, *, flags: tuple[str, ...] = (), every: str = "auto"
) -> None:
    options = *launcher_options(RANKS), "--max-restarts", len(plan.faults), *flags
    command = python, "-m", "hangless", "run", *options, SCRIPTS / "on_hangless.py", job.folder
    job.wait(job.start(*command, HANGLESS_SNAPSHOT_EVERY=every))


def start_torchrun(
    job: Job, plan: Plan, python: Path, ranks: int, script: str, *arguments: object, **variables: object
) -> subprocess.Popen:
    options = *launcher_options(ranks), "--max-restarts", len(plan.faults)
    tuning = TUNED_TORCHRUN if plan.is_tuned else ()
    command = python, *TORCHRUN, *options, *tuning, SCRIPTS / script, job.folder, *arguments
    return job.start(*command, PYTHONPATH=SCRIPTS, **variables)


def run_torchrun(job: Job, plan: Plan, python: Path, *, script: str = "on_torchrun.py") -> None:
    job.wait(start_torchrun(job, plan, python, RANKS, script))


def run_torchft(job: Job, plan: Plan, python: Path) -> None:
    address = f"{LOOPBACK}:{free_port()}"
    tuning = TUNED_LIGHTHOUSE if plan.is_tuned else ()
    job.start(python.with_name("torchft_lighthouse"), "--bind", address, "--min_replicas", 1, *tuning)
    replicas = [
        start_torchrun(job, plan, python, 1, "on_torchft.py", replica, TORCHFT_LIGHTHOUSE=f"http://{address}")
        for replica in range(RANKS)
    ]
    job.wait(*replicas)


def run_nvidia(job: Job, plan: Plan, python: Path) -> None:
    # Rank 0 would serve the store on every interface. It uses one that it finds on the port.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    size = RANKS + plan.faults.count("kill")
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": store.port, "WORLD_SIZE": size}
    shared["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Each of its polls of the store would print two warnings.
    ranks = [
        job.start(python, SCRIPTS / "on_nvidia.py", job.folder, RANK=rank, LOCAL_RANK=rank, **shared)
        for rank in range(size)
    ]
    job.wait(*ranks, allowed=(0, -signal.SIGKILL))


@dataclass(frozen=True)
class Contender:
    """One way to recover, with one choice of settings."""

    title: str
    run: Callable[[Job, Plan, Path], None]
    is_ours: bool = False
    warms_up: bool = False
    is_tuned: bool = False
    package: str = ""  # What it needs in the peers' environment.
    goes_on_alone: bool = False  # Its survivor trains on, so its steps and weights are not the planned ones.


NVIDIA = "nvidia-resiliency-ext"
MODULES = {"torchft": "torchft", NVIDIA: "nvidia_resiliency_ext.inprocess"}
CONTENDERS = {
    "hangless": Contender("hangless", run_hangless, is_ours=True, warms_up=True),
    "every-step": Contender(
        "hangless, every step", partial(run_hangless, every="1"), is_ours=True, warms_up=True
    ),
    "watch": Contender(
        "hangless --watch", partial(run_hangless, flags=("--watch",)), is_ours=True, warms_up=True
    ),
    "cold": Contender(
        "hangless --cold-restarts", partial(run_hangless, flags=("--cold-restarts",)), is_ours=True
    ),
    "torchrun": Contender("torchrun", run_torchrun),
    "torchrun-tuned": Contender("torchrun, tuned", run_torchrun, is_tuned=True),
    "torchft": Contender("torchft", run_torchft, package="torchft", goes_on_alone=True),
    "torchft-tuned": Contender(
        "torchft, tuned", run_torchft, is_tuned=True, package="torchft", goes_on_alone=True
    ),
    "nvidia": Contender("NVIDIA in-process", run_nvidia, package=NVIDIA),
    "nvidia-tuned": Contender("NVIDIA in-process, tuned", run_nvidia, is_tuned=True, package=NVIDIA),
}


@dataclass(frozen=True)
class Row:
    """What one job's faults cost, in the order in which they came."""

    title: str
    faults: list[tuple[str, float]]  # The kind, and the seconds.
    step_seconds: float

    def median(self, kind: str) -> float:
        return statistics.median(seconds for other, seconds in self.faults if other == kind)


def seconds_lost(fault: Event, steps: list[Event], ranks: int) -> float:
    """The time from the fault until `ranks` ranks have together ended its step, or else a later one."""
    ends: dict[int, float] = {}
    for event in steps:
        if event.time > fault.time and event.step >= fault.step and event.contributors >= ranks:
            ends.setdefault(event.rank, event.time)
    return sorted(ends.values())[ranks - 1] - fault.time


def step_seconds(steps: list[Event]) -> float:
    """The mean time of a step in the last stretch without a fault, with its checkpoints or snapshots."""
    ends = [event.time for event in steps if event.rank == 0][-STEPS_APART:]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def check(job: Job, contender: Contender, plan: Plan, events: list[Event], weights: str | None) -> None:
    """Raise JobError unless the job suffered its faults, did every step, and ended with the right weights."""
    if (faults := [event.kind for event in events if event.is_fault]) != plan.faults:
        raise job.error(f"its faults were {faults}, and not {plan.faults}")
    ends = [event for event in events if event.kind == "end"]
    if len(ends) != RANKS or len({(end.step, end.weights) for end in ends}) != 1:
        raise job.error(f"its ranks did not end alike: {ends}")
    steps = [event.step for event in events if event.kind == "step" and event.rank == 0]
    if sorted(set(steps)) != list(range(ends[0].step)) and not contender.goes_on_alone:
        raise job.error("it left out steps")
    if contender.goes_on_alone and steps != list(range(steps[0], ends[0].step)):
        raise job.error("its survivor left out steps, or ran some again")
    if weights not in (None, ends[0].weights):
        raise job.error("its weights differ from those of a run without a fault")


def play(contender: Contender, plan: Plan, python: Path, weights: str | None = None) -> list[Event]:
    """Run the contender's job, check it, and return its events."""
    with new_job(SECONDS_TO_START + SECONDS_FOR_A_FAULT * len(plan.faults)) as job:
        plan.save(job.folder)
        contender.run(job, plan, python)
        events = Journal(job.folder).events()
        check(job, contender, plan, events, weights)
    return events


@cache
def weights_without_faults(total_steps: int) -> str:
    """From our script under plain torchrun, where it is stock Gloo and a `range`."""
    plain = Contender("no fault", partial(run_torchrun, script="on_hangless.py"))
    return play(plain, Plan([], total_steps, is_tuned=True), Path(sys.executable))[-1].weights


def measure(contender: Contender, faults: list[str], python: Path) -> list[Row]:
    plan = Plan(faults, WARM_UP_STEPS if contender.warms_up else STEPS_APART, contender.is_tuned)
    weights = None if contender.goes_on_alone else weights_without_faults(plan.total_steps)
    events = play(contender, plan, python, weights)
    steps = [event for event in events if event.kind == "step"]

    def row(title: str, ranks: int) -> Row:
        costs = [(event.kind, seconds_lost(event, steps, ranks)) for event in events if event.is_fault]
        return Row(title, costs, step_seconds(steps))

    if contender.goes_on_alone:
        return [row(f"{contender.title}: survivor alone", 1), row(f"{contender.title}: both ranks", RANKS)]
    return [row(contender.title, RANKS)]


@cache
def peer_version(python: Path | None, package: str) -> str:
    """The package's version in the peers' environment. Raise JobError if it cannot be used there."""
    if python is None:
        raise JobError("it needs --peers")
    program = f"import importlib.metadata as m, {MODULES[package]}; print(m.version({package!r}))"
    try:
        answer = subprocess.run([python, "-c", program], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JobError(str(error)) from None
    if answer.returncode != 0:
        raise JobError(answer.stderr.strip().rpartition("\n")[2])
    return answer.stdout.strip()


def print_row(row: Row, ours: Row | None) -> None:
    cells = f"{row.title:32}{duration(row.faults[0][1]):>12}"
    for kind in FAULTS:
        ratio = f"{row.median(kind) / ours.median(kind):.2f}x" if ours else ""
        cells += f"{duration(row.median(kind)):>10}{ratio:>9}"
    print(f"{cells}{duration(row.step_seconds):>10}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        metavar="NAME",
        help=f"some of: {' '.join(CONTENDERS)}",
    )
    parser.add_argument(
        "--peers", type=Path, metavar="FOLDER", help=f"a virtual environment with {' and '.join(MODULES)}"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("it takes at least 1 round")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peers_python = arguments.peers and arguments.peers.absolute() / "bin" / "python"
    print(f"{describe_machine()}\nFrom the fault to the end of its step, median of {arguments.rounds}\n")
    headings = "".join(f"{heading:>10}{'/ ours':>9}" for heading in FAULTS.values())
    print(f"{'':32}{'first kill':>12}{headings}{'a step':>10}", flush=True)
    ours, versions, has_failed = None, {}, False
    for name, contender in CONTENDERS.items():
        if name not in arguments.contenders:
            continue
        try:
            if contender.package:
                versions[contender.package] = peer_version(peers_python, contender.package)
            python = peers_python if contender.package else Path(sys.executable)
            rows = measure(contender, list(FAULTS) * arguments.rounds, python)
        except JobError as error:
            has_failed |= contender.is_ours
            print(f"{contender.title} {'FAILED' if contender.is_ours else 'is skipped'}: {error}", flush=True)
            continue
        ours = rows[0] if name == "hangless" else ours
        for row in rows:
            print_row(row, ours)
    if versions:
        print("\n" + ", ".join(f"{package} {version}" for package, version in versions.items()))
    sys.exit(1 if has_failed else 0)


if __name__ == "__main__":
    main()

"""One look at a job from outside: finds its ranks, reads them for a while, and prints what they show."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hangless.cli._terminal import CommandError, print_json
from hangless.cli.status.outside._finding import PROCESSES_CHANGED, Finding, find
from hangless.cli.status.outside._numbering import LocalJob, number_ranks
from hangless.cli.status.outside._process import Process, process_tree
from hangless.cli.status.outside._report import build_status, print_status
from hangless.cli.status.outside._sampling import RankReading, Sampler, State
from hangless.cli.status.outside._search import Search
from hangless.cli.status.outside._stacks import read_workers
from hangless.monitor.local._stack_dump import find_py_spy
from hangless.record._snapshot import Stacks

# A job that does not move in a short look is read for longer, so that a slow step is not taken for a hang.
_SHORT_LOOK = 1.0
_LONG_LOOK = 3.0
_MIN_SAMPLES = 4
_PAUSE = 0.15
_MAX_READERS = 8
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def look(pid: int, *, as_json: bool, all_threads: bool) -> bool:
    """Print what the ranks of this process's job are doing. Return whether any stand apart."""
    py_spy = find_py_spy()
    if py_spy is None:
        raise CommandError("--pid needs py-spy to read stacks: pip install 'hangless[stacks]'")
    job = _find_job(pid, py_spy)
    began = time.monotonic()
    ranks = _read_ranks(job, py_spy)
    seconds = time.monotonic() - began
    finding = PROCESSES_CHANGED if _has_changed(job, pid, py_spy) else _judge(job, ranks)
    stacks = {rank.number: _stacks_to_show(job, rank, py_spy, all_threads) for rank in ranks}
    status = build_status(pid, job, ranks, finding, stacks, seconds)
    if as_json:
        print_json(status)
    else:
        print_status(status, job)
    return bool(status.apart)


def _find_job(pid: int, py_spy: str) -> LocalJob:
    processes = process_tree()
    given = processes.get(pid)
    if given is None:
        raise CommandError(f"there is no process {pid} on this host")
    if given.is_zombie:
        raise CommandError(f"process {pid} has ended; give the pid of its launcher or of another rank")
    members = Search(processes, py_spy).job_of(given)
    # Where we may not read, we cannot tell ranks from other processes either.
    for process in [member.process for member in members] or reversed(given.family()):
        if process.is_forbidden:
            raise CommandError(_what_is_needed(process))
    if not members:
        raise CommandError(
            f"found no Python ranks at or beneath process {pid} ({given.name})\n"
            "give the pid of the launcher or of a rank, on a host where ranks run"
        )
    return number_ranks(members)


def _what_is_needed(process: Process) -> str:
    scope = ""
    with contextlib.suppress(OSError):
        scope = f" (it is {_PTRACE_SCOPE.read_text().strip()} here)"
    return (
        f"no permission to read process {process.pid} ({process.name}). Reading its stack needs:\n"
        "- to be the job's user, or root\n"
        f"- unless you are root, the sysctl kernel.yama.ptrace_scope at 0{scope}; at 3, root is refused too\n"
        "- in a container, usually the capability CAP_SYS_PTRACE, as from docker run --cap-add SYS_PTRACE"
    )


def _read_ranks(job: LocalJob, py_spy: str) -> list[RankReading]:
    """Sample all ranks side by side, until they are seen to move or the long look is over."""
    samplers = [Sampler(number, process, py_spy) for number, process in job.processes.items()]
    began = time.monotonic()
    count = 0
    with ThreadPoolExecutor(min(_MAX_READERS, os.cpu_count() or 1)) as readers:
        while True:
            list(readers.map(Sampler.sample, samplers))
            count += 1
            elapsed = time.monotonic() - began
            if count >= _MIN_SAMPLES and elapsed >= _SHORT_LOOK:
                ranks = [sampler.reading() for sampler in samplers]
                if elapsed >= _LONG_LOOK or all(rank.state is State.MOVING for rank in ranks):
                    return ranks
            time.sleep(_PAUSE)


def _has_changed(job: LocalJob, pid: int, py_spy: str) -> bool:
    """Whether ranks have begun or ended since the job was found."""

    def living(job: LocalJob) -> set[int]:
        return {process.pid for process in job.processes.values() if process and not process.is_zombie}

    try:
        return living(_find_job(pid, py_spy)) != living(job)
    except CommandError:
        return True


def _judge(job: LocalJob, ranks: list[RankReading]) -> Finding:
    unread = [rank for rank in ranks if rank.state is State.UNREAD]
    if unread and all(rank.state in (State.UNREAD, State.ENDED, State.NO_PYTHON) for rank in ranks):
        raise CommandError(
            "py-spy could read no rank. It may not know the job's version of Python, or lack CAP_SYS_PTRACE\n"
            f"to see why, run: py-spy dump --nonblocking --pid {unread[0].pid}"
        )
    return find(job, ranks)


def _stacks_to_show(job: LocalJob, rank: RankReading, py_spy: str, all_threads: bool) -> Stacks:
    process = job.processes[rank.number]
    if not all_threads or process is None:
        return Stacks(0.0, rank.threads[:1])
    return Stacks(0.0, rank.threads, workers=tuple(read_workers(py_spy, process)))

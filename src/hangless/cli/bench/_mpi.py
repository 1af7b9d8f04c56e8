"""Runs a job's ranks under Open MPI's launcher, so that MPI can take turns with torch's backends in them."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from hangless.cli._terminal import CommandError
from hangless.cli.bench._jobs import job_environment, with_output_tail

_T = TypeVar("_T")
# MPI uses shared memory only. Ranks are pinned to cores for MPI's turns alone, by `pinned_to_core`.
_MPIRUN_OPTIONS = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,sm"
_SCRIPTS = Path(sysconfig.get_path("scripts"))
# After SIGTERM, mpirun gets this long to end its ranks. Then it is killed.
_EXIT_TIMEOUT = 10


def is_installed() -> bool:
    """Whether mpi4py and Open MPI are installed beside this Python, where mpi4py looks for the library."""
    return bool(importlib.util.find_spec("mpi4py")) and (_SCRIPTS / "ompi_info").exists()


@contextlib.contextmanager
def pinned_to_core(rank: int, ranks: int) -> Iterator[None]:
    """Pin this rank to its own core during the block, as Open MPI does by default, if there are enough."""
    cores = os.sched_getaffinity(0)
    if ranks <= len(cores):
        os.sched_setaffinity(0, [sorted(cores)[rank]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_job(function: Callable[..., _T], world_size: int, *args: object) -> list[_T]:
    """Like `_jobs.run_job`, but under mpirun. The call and the results are passed as pickle files."""
    with job_environment() as (folder, env):
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        rank_command = [sys.executable, "-m", __name__, str(folder)]
        with (folder / "output").open("w") as output:
            launcher = subprocess.Popen(
                [_SCRIPTS / "mpirun", *_MPIRUN_OPTIONS.split(), "-n", str(world_size), *rank_command],
                env=os.environ | env | {"OMP_NUM_THREADS": "1", "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            status = launcher.wait()
        finally:
            _end_launcher(launcher)
        if status:
            problem = f"mpirun ended with status {status}; --no-mpi leaves Open MPI out"
            raise CommandError(with_output_tail(problem, (folder / "output").read_text(errors="replace")))
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _end_launcher(launcher: subprocess.Popen[bytes]) -> None:
    """End mpirun if it still runs. It is our child, and `Popen` sends no signal once it has reaped it."""
    launcher.terminate()  # It passes this on to the ranks.
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(_EXIT_TIMEOUT)
    launcher.kill()
    launcher.wait()


def _run_rank(folder: Path) -> None:
    """The main function of each process that mpirun starts."""
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    world_size = int(os.environ["OMPI_COMM_WORLD_SIZE"])
    function, args = pickle.loads((folder / "call").read_bytes())
    result = function(rank, world_size, f"file://{folder / 'rendezvous'}", *args)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))

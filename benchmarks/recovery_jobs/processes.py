"""Runs the processes of one job within a time limit, and leaves none of them behind."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from hangless.cli.bench._jobs import job_environment, with_output_tail
from hangless.cli.bench._monitors import JOB_MARK_VARIABLE
from hangless.cli.bench._signals import send_signal

LOOPBACK = "127.0.0.1"


class JobError(Exception):
    """A job failed, ran out of time, or did not do what was planned."""


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def launcher_options(ranks: int) -> list[object]:
    """The options that torchrun and `hangless run` need for a job on this host."""
    return ["--nproc-per-node", ranks, "--master-addr", LOOPBACK, "--master-port", free_port()]


class Job:
    """Processes that share a scratch folder, a file for their output and a deadline."""

    def __init__(self, folder: Path, env: dict[str, str], seconds: float) -> None:
        self.folder = folder
        self._env = os.environ | env | {"OMP_NUM_THREADS": "1"}
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)  # It would slow every cold start.
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._output = folder / "output.txt"
        self._children: list[subprocess.Popen] = []

    def start(self, *command: object, **variables: object) -> subprocess.Popen:
        env = self._env | {name: str(value) for name, value in variables.items()}
        with self._output.open("ab") as output:
            child = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
            )
        self._children.append(child)
        return child

    def wait(self, *children: subprocess.Popen, allowed: tuple[int, ...] = (0,)) -> None:
        """Wait for these processes. Raise JobError at the deadline, or for a status that is not allowed."""
        for child in children:
            try:
                status = child.wait(self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise self.error(f"it was still running after {self._seconds:.0f} s") from None
            if status not in allowed:
                raise self.error(f"a process ended with status {status}")

    def error(self, problem: str) -> JobError:
        return JobError(with_output_tail(problem, self._output.read_text(errors="replace")))

    def end(self) -> None:
        """Kill what is left. Ranks and monitors detach themselves, so a variable tells which are ours."""
        for child in self._children:
            child.kill()
            child.wait()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(JOB_MARK_VARIABLE) == self._env[JOB_MARK_VARIABLE]:
                    send_signal(process, signal.SIGKILL)


@contextlib.contextmanager
def new_job(seconds: float) -> Iterator[Job]:
    with job_environment() as (folder, env):
        job = Job(folder, env, seconds)
        try:
            yield job
        finally:
            job.end()

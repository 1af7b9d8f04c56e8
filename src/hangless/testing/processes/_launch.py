"""Runs a function as a job of fresh processes, forked from a server that has imported torch."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangless.system.forks._forks import Process
from hangless.testing.processes._coverage import coverage_settings
from hangless.testing.processes._fork_server import fork_server, import_path
from hangless.testing.processes._preload import preload
from hangless.testing.processes._program import Program, SavedResult, output_file, program_file, result_file
from hangless.testing.processes._variables import reserve_port

__all__ = ["Outcome", "Ranks", "UnpicklableError", "launch", "preload"]


class UnpicklableError(Exception):
    """Stands in for a rank's exception that could not be pickled. It has that one's type name and text."""


@dataclass(frozen=True)
class Outcome:
    """How one rank ended: what its function returned or raised, its exit code and what it printed."""

    value: Any
    error: BaseException | None
    traceback: str
    exit_code: int  # Negative for a signal.
    output: str


class Ranks:
    """The processes of one launch. Leaving the `with` block kills those that are left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[Process] = []
        self._reservation = reserve_port()
        self.port: int = self._reservation.getsockname()[1]
        """The ranks' `MASTER_PORT`."""

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pids(self) -> list[int]:
        """The ranks' pids. To signal a rank, use `processes[rank].send_signal`: a pid can be reused."""
        return [process.pid for process in self.processes]

    def output(self, rank: int) -> str:
        """All that the rank has written to its standard output and error so far."""
        return output_file(self.folder, rank).read_text(errors="replace")

    def wait(self, timeout: float, ranks: Iterable[int] | None = None) -> list[Outcome]:
        """Wait for `ranks` (by default all) to end, and return their outcomes in that order."""
        all_ranks = range(len(self.processes))
        chosen = list(all_ranks if ranks is None else ranks)
        deadline = time.monotonic() + timeout
        polled = {rank: self.processes[rank].poll(deadline) for rank in chosen}
        codes = {rank: code for rank, code in polled.items() if code is not None}
        if running := [rank for rank in chosen if rank not in codes]:
            outputs = "".join(f"\n--- output of rank {rank} ---\n{self.output(rank)}" for rank in all_ranks)
            raise TimeoutError(f"ranks {running} were still running after {timeout:g} s{outputs}")
        return [self._outcome(rank, codes[rank]) for rank in chosen]

    def close(self) -> None:
        """Kill the ranks that are left, with their process groups, and remove the launch's files."""
        for process in self.processes:  # Kill all before waiting, or a survivor would report a death.
            process.kill()
        for process in self.processes:
            process.close()
        self._reservation.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _outcome(self, rank: int, exit_code: int) -> Outcome:
        path = result_file(self.folder, rank)
        saved: SavedResult = pickle.loads(path.read_bytes()) if path.exists() else SavedResult()
        error: BaseException | None = UnpicklableError(saved.summary) if saved.traceback else None
        if saved.error is not None:
            with contextlib.suppress(Exception):
                error = pickle.loads(saved.error)
        value = None if saved.value is None else pickle.loads(saved.value)
        return Outcome(value, error, saved.traceback, exit_code, self.output(rank))


def main_module() -> dict[str, str]:
    """How `multiprocessing.spawn.prepare` can load this process's `__main__` in another."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return {"init_main_from_name": spec.name}
    if path := getattr(main, "__file__", None):
        return {"init_main_from_path": os.path.abspath(path)}
    return {}


def launch(
    function: Callable[..., object], world_size: int, *args: object, env: Mapping[str, str] | None = None
) -> Ranks:
    """Call `function(rank, world_size, init_method, *args)` in each of `world_size` new processes.

    They get this process's `sys.path`, working directory and environment, and end as a script would. They
    also get `RANK` and the like as under torchrun, and then `env`. No group is initialised. Variables that
    torch reads on import keep the server's values.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    preparation: dict[str, Any] = {"sys_path": import_path(), "sys_argv": sys.argv, "dir": os.getcwd()}
    if getattr(function, "__module__", None) == "__main__":
        preparation.update(main_module())
    call = pickle.dumps((function, args))

    server = fork_server()
    ranks = Ranks(Path(tempfile.mkdtemp(prefix="job-", dir=server.folder)))
    try:
        program = Program(
            call, world_size, ranks.port, dict(os.environ), dict(env or {}), preparation, coverage_settings()
        )
        program_file(ranks.folder).write_bytes(pickle.dumps(program))
        for rank in range(world_size):
            output_file(ranks.folder, rank).touch()
            ranks.processes.append(server.fork_rank(ranks.folder, rank))
    except BaseException:
        ranks.close()
        raise
    return ranks

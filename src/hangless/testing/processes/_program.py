"""What a freshly forked rank does: copy the caller's state, call the function and save the result.

The caller and its ranks share a folder, with the program in it and each rank's output and result.
"""

from __future__ import annotations

import multiprocessing.spawn
import os
import pickle
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hangless.testing.processes._coverage import start_coverage
from hangless.testing.processes._variables import set_rank_variables


@dataclass(frozen=True)
class Program:
    """What every rank of a launch runs, and the state of the caller that it needs for that."""

    # The function and its arguments. They are pickled separately, because unpickling them imports modules,
    # which needs the caller's `sys.path` first.
    call: bytes
    world_size: int
    port: int  # For `MASTER_PORT`.
    environment: dict[str, str]  # The caller's.
    overrides: dict[str, str]  # The variables that the launch asked for, which replace all others.
    preparation: dict[str, Any]  # For `multiprocessing.spawn.prepare`.
    coverage: str | None


@dataclass(frozen=True)
class SavedResult:
    """What a rank's function returned or raised.

    The value and the error are pickled separately, so that the text survives if the error cannot be
    unpickled.
    """

    value: bytes | None = None
    error: bytes | None = None
    summary: str = ""
    traceback: str = ""


def program_file(folder: Path) -> Path:
    return folder / "program"


def output_file(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.output"


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.ending"


def _redirect_output(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _copy_callers_state(program: Program, rank: int) -> None:
    """Make this fork of the server look like a process that the caller has just started."""
    import torch

    os.environ.clear()
    os.environ.update(program.environment)
    set_rank_variables(rank, program.world_size, program.port)
    os.environ.update(program.overrides)
    tempfile.tempdir = None  # It caches the server's TMPDIR.
    torch.set_num_threads(1)
    # Separate programs do not share a seed, and a test may rely on its ranks' values being distinct.
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    start_coverage(program.coverage)
    multiprocessing.spawn.prepare(program.preparation)


def _result_of_error(error: BaseException) -> SavedResult:
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = None
    summary = "".join(traceback.format_exception_only(error)).strip()
    return SavedResult(error=pickled, summary=summary, traceback="".join(traceback.format_exception(error)))


def run_program(folder: Path, rank: int) -> None:
    """Run one rank of the program in `folder`. An exception is saved, and then ends the process as usual."""
    pid = os.getpid()

    def save(saved: SavedResult) -> None:
        if os.getpid() == pid:  # A child that the function forked may come back through here too.
            # Written under another name first, so that a rank that is killed leaves no half result.
            partial = folder / f"{rank}.draft"
            partial.write_bytes(pickle.dumps(saved))
            partial.replace(result_file(folder, rank))

    _redirect_output(output_file(folder, rank))
    try:
        program: Program = pickle.loads(program_file(folder).read_bytes())
        _copy_callers_state(program, rank)
        function, args = pickle.loads(program.call)
        value = function(rank, program.world_size, f"file://{folder / 'store'}", *args)
        save(SavedResult(value=pickle.dumps(value)))
    except SystemExit:
        raise
    except BaseException as error:
        save(_result_of_error(error))
        raise

"""What a rank tells `hangless run` about the jobs that it joins.

The launcher needs that to find the ledgers. It then prints the verdict, in place of the ranks and
the monitor.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

ARRIVALS_VARIABLE = "_HANGLESS_ROLL"
"""Names the arrivals file, to which each rank adds a line for each job that it joins."""


class Arrival(msgspec.Struct, frozen=True):
    """One line of the arrivals file: a rank has joined a job."""

    job: str
    ledger_folder: str | None
    report_folder: str | None
    rank: int
    launcher_rank: str
    """The rank that the launcher gave this process. A shrink changes `rank`, but not this."""


def is_watching() -> bool:
    """Whether this process runs under `hangless run`."""
    return os.access(os.environ.get(ARRIVALS_VARIABLE, ""), os.W_OK)


def record_arrival(job: str, ledger_folder: str | None, report_folder: str | None, rank: int) -> None:
    """Appends to the arrivals file, if there is one."""
    arrival = Arrival(job, ledger_folder, report_folder, rank, os.environ.get("RANK", ""))
    if is_watching():
        # One unbuffered write in append mode, so that the lines of several ranks do not mix.
        with contextlib.suppress(OSError), open(os.environ[ARRIVALS_VARIABLE], "ab", buffering=0) as arrivals:
            arrivals.write(msgspec.json.encode(arrival) + b"\n")


def read_arrivals(path: Path) -> list[Arrival]:
    """The complete lines of an arrivals file. A rank may be writing the last one."""
    return [msgspec.json.decode(line, type=Arrival) for line in path.read_bytes().split(b"\n")[:-1]]

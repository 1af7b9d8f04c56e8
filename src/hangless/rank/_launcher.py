"""What a rank tells `hangless run`, which prints the verdict in place of the ranks and the monitor."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import msgspec

ARRIVALS_VARIABLE = "_HANGLESS_ROLL"
"""Names a file, to which each rank adds a line for each job that it joins."""


class Arrival(msgspec.Struct, frozen=True):
    job: str
    ledger_folder: str | None
    report_folder: str | None
    rank: int
    first_rank: str
    """The rank that the launcher gave it."""


def is_watching() -> bool:
    return os.access(os.environ.get(ARRIVALS_VARIABLE, ""), os.W_OK)


def record_arrival(job: str, ledger_folder: str | None, report_folder: str | None, rank: int) -> None:
    arrival = Arrival(job, ledger_folder, report_folder, rank, os.environ.get("RANK", ""))
    if is_watching():
        with contextlib.suppress(OSError), open(os.environ[ARRIVALS_VARIABLE], "ab", buffering=0) as arrivals:
            arrivals.write(msgspec.json.encode(arrival) + b"\n")


def read_arrivals(path: Path) -> list[Arrival]:
    return [msgspec.json.decode(line, type=Arrival) for line in path.read_bytes().split(b"\n")[:-1]]

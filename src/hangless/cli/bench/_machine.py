"""Describes the machine that a benchmark ran on, without which its figures mean little."""

from __future__ import annotations

import os
import platform
from importlib.metadata import version

from msgspec import Struct

from hangless.diagnosis._text import plural


class Machine(Struct, frozen=True):
    """The versions in use, and the cores that this process may run on. It is part of `bench --json`."""

    hangless: str
    torch: str
    python: str
    architecture: str
    cores: int

    def __str__(self) -> str:
        return f"torch {self.torch}, Python {self.python}, {plural(self.cores, f'{self.architecture} core')}"


def describe_machine() -> Machine:
    cores = len(os.sched_getaffinity(0))
    return Machine(
        version("hangless"), version("torch"), platform.python_version(), platform.machine(), cores
    )

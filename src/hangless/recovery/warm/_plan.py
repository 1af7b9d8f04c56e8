"""Decides, from the descriptions of the first attempt, what the fork server imports and whom it can serve."""

from __future__ import annotations

import itertools
import re
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from hangless.record._frames import installed_path
from hangless.recovery.warm._imports import Description

# What torchrun and `hangless run` may set anew for each rank or attempt.
_PER_PROCESS = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|_?HANGLESS_.*"
)
# These are never the user's own code, even when they are installed from a checkout.
_RUNTIME_PACKAGES = ("hangless", "torch", "torchgen", "functorch")
_STANDARD_LIBRARY = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib"))


class ColdStartError(Exception):
    """A rank must start cold. The text says why."""


class Program(NamedTuple):
    """What a command line has Python run."""

    target: str
    """The path of a script, or the name of a module."""
    is_module: bool


def parse_command(command: Sequence[str]) -> tuple[Program, list[str]]:
    """The program and its arguments, in a command of the form `python -u [-m] target ...`."""
    match list(command):
        case [sys.executable, "-u", "-m", module, *arguments]:
            return Program(module, is_module=True), arguments
        case [sys.executable, "-u", script, *arguments] if not script.startswith("-"):
            return Program(script, is_module=False), arguments
    raise ColdStartError("they are not started directly by the launcher's own Python")


def is_per_process(variable: str) -> bool:
    """Whether this variable may differ between ranks, or between attempts."""
    return _PER_PROCESS.fullmatch(variable) is not None


def _shared(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not is_per_process(name)}


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The variables whose values differ, apart from those that are set for each process."""
    return sorted({name for name, _ in _shared(first).items() ^ _shared(second).items()})


class Plan(Struct, frozen=True):
    """What the fork server imports, and how. No environment here has the variables of a single process."""

    command: list[str]
    files: dict[str, str]
    """The file of each module that some rank has imported, the user's own included."""
    modules_before_torch: list[str]
    modules_at_torch: set[str]
    environment_at_start: dict[str, str]
    environment_at_torch: dict[str, str]
    later_environments: list[dict[str, str]]
    """What the ranks had when they described themselves."""
    local_ranks: list[str]
    """The `LOCAL_RANK` of each of those ranks."""
    local_world_size: int
    left_out: dict[str, str] = {}
    """The modules that an earlier server could not preload, each with the reason."""

    @property
    def program(self) -> Program:
        return parse_command(self.command)[0]

    def is_users(self, module: str, file: str) -> bool:
        """Whether this module is the user's own code."""
        package = module.partition(".")[0]
        program = self.program
        if program.is_module and package == program.target.partition(".")[0]:
            return True
        return not (
            package in _RUNTIME_PACKAGES or installed_path(file) or file.startswith(_STANDARD_LIBRARY)
        )

    def check_start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises `ColdStartError` unless a fork of the server can stand for this process."""
        if parse_command(command)[0] != self.program:
            raise ColdStartError("the first attempt ran another program")
        # Any variable counts, since native code reads them unseen.
        if changed := differences(environment, self.environment_at_start):
            raise ColdStartError(f"{changed[0]} is not as it was when the packages were imported")
        changed = differences(self.environment_at_start, self.environment_at_torch)
        if changed and environment.get("LOCAL_RANK", "") not in self.local_ranks:
            raise ColdStartError(f"{changed[0]} is set before `import torch`, and may differ between ranks")


def make_plan(descriptions: Sequence[Description]) -> Plan:
    """The plan that serves all of these ranks. Raises `ColdStartError` if there is none."""
    first = descriptions[0]
    parse_command(first.command)
    files: dict[str, str] = {}
    for each in descriptions:
        if each.environment_at_torch is None or first.environment_at_torch is None:
            raise ColdStartError("`import torch` did not load hangless")
        changed = differences(each.environment_at_start, first.environment_at_start)
        changed += differences(each.environment_at_torch, first.environment_at_torch)
        if changed:
            raise ColdStartError(f"{changed[0]} differs between them at `import torch`")
        for name, file in each.files.items():
            if files.setdefault(name, file) != file:
                raise ColdStartError(f"they import {name} from different files")
    return Plan(
        command=first.command,
        files=files,
        modules_before_torch=list(itertools.takewhile(lambda name: name != "torch", first.modules_at_torch)),
        modules_at_torch=set.intersection(*(set(each.modules_at_torch) for each in descriptions)),
        environment_at_start=_shared(first.environment_at_start),
        environment_at_torch=_shared(first.environment_at_torch or {}),
        later_environments=[_shared(each.environment_now) for each in descriptions],
        local_ranks=[each.environment_at_start.get("LOCAL_RANK", "") for each in descriptions],
        local_world_size=int(first.environment_at_start.get("LOCAL_WORLD_SIZE") or len(descriptions)),
    )

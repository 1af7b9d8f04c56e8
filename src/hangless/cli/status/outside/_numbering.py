"""Gives the ranks that were found their numbers, and works out which ranks are not among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from hangless.cli._terminal import CommandError
from hangless.cli.status.outside._process import TORCHRUN_VARIABLE, Process
from hangless.cli.status.outside._search import Member
from hangless.diagnosis import _text as text

LOCAL_RANK = "LOCAL_RANK"
START_ORDER = "start order"

# A larger number is taken for a mistake. Ranks that are not here are listed, which takes memory.
_MAX_WORLD_SIZE = 1_000_000


class _Convention(NamedTuple):
    """The variables in which one kind of launcher tells a rank its place."""

    rank: str
    world_size: str
    local_size: str = ""


# Launchers run inside each other, as torchrun or mpirun inside a Slurm job. The inner ones come first.
_CONVENTIONS = (
    _Convention("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Convention("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Convention("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Convention("SLURM_PROCID", "SLURM_NTASKS"),
    _Convention(LOCAL_RANK, "WORLD_SIZE"),
)


@dataclass(frozen=True)
class LocalJob:
    """The part of a job that is on this host."""

    numbered_by: str
    """The variable that the numbers are from, or `START_ORDER`."""
    world_size: int | None
    processes: dict[int, Process | None]
    """By number. A rank that has ended has a zombie, or None if there is none that must be its own."""

    @property
    def has_global_ranks(self) -> bool:
        return self.numbered_by not in (LOCAL_RANK, START_ORDER)

    @property
    def is_whole(self) -> bool:
        return len(self.processes) == self.world_size

    @property
    def unseen(self) -> list[int]:
        """The ranks of which this host shows nothing, as far as their numbers are known."""
        size = self.world_size if self.has_global_ranks else None
        return [rank for rank in range(size or 0) if rank not in self.processes]

    def name(self, numbers: list[int]) -> str:
        """As in "ranks 0-2". A number that may not be the global rank is never called a rank."""
        if self.numbered_by == START_ORDER:
            return f"{'process' if len(numbers) == 1 else 'processes'} #{text.ranges(numbers)}"
        return text.ranks(numbers) if self.has_global_ranks else f"local {text.ranks(numbers)}"


def number_ranks(members: list[Member]) -> LocalJob:
    """Numbers the members of one job by the first variable that tells them all apart."""
    if not members[0].variables:
        return _in_start_order(members)
    for convention in _CONVENTIONS:
        numbers = [_number(member.variables, convention.rank) for member in members]
        by_rank = {rank: member for rank, member in zip(numbers, members, strict=True) if rank is not None}
        if len(by_rank) == len(members):
            return _by_convention(by_rank, convention)
    pids = ", ".join(str(member.process.pid) for member in members[:8])
    raise CommandError(
        f"the rank variables of processes {pids} are not distinct numbers; "
        "if these are several jobs, give the pid of one launcher"
    )


def _number(variables: dict[str, str], name: str) -> int | None:
    value = variables.get(name, "")
    is_number = value.isascii() and value.isdecimal() and len(value) < 10
    return int(value) if is_number and int(value) <= _MAX_WORLD_SIZE else None


def _in_start_order(members: list[Member]) -> LocalJob:
    processes = [*(member.process for member in members), *_zombies_beside(members)]
    processes.sort(key=lambda process: (process.status.started, process.pid))
    return LocalJob(START_ORDER, None, dict(enumerate(processes)))


def _by_convention(members: dict[int, Member], convention: _Convention) -> LocalJob:
    world_size = _number(next(iter(members.values())).variables, convention.world_size)
    if world_size is not None and world_size <= max(members):
        world_size = None
    expected = {
        rank
        for number, member in members.items()
        for rank in _on_host(number, member, convention, world_size)
    }
    zombies = _zombies_beside(list(members.values()))
    # A zombie has lost its variables. But if there is one for each absent rank, they are those ranks.
    if not expected and convention.rank != LOCAL_RANK and len(members) + len(zombies) == world_size:
        expected = set(range(world_size))
    ended = expected - members.keys()
    zombie = zombies[0] if len(zombies) == len(ended) == 1 else None
    # A process whose variables we may not read could be any of the absent ranks.
    if any(not each.environment and each.is_forbidden for each in _siblings(list(members.values()))):
        ended = set()
    processes = {rank: member.process for rank, member in members.items()} | dict.fromkeys(ended, zombie)
    return LocalJob(convention.rank, world_size, dict(sorted(processes.items())))


def _on_host(rank: int, member: Member, convention: _Convention, world_size: int | None) -> list[int]:
    """The ranks that were started on this host, according to one of them. Empty if it does not say."""
    variables = member.variables
    local_size = _number(variables, convention.local_size)
    local_rank = _number(variables, LOCAL_RANK)
    ranks: list[int] = []
    if local_size and local_size == world_size:
        ranks = list(range(local_size))
    elif local_size and local_rank is not None and TORCHRUN_VARIABLE in variables:
        # Torchrun gives a host consecutive ranks. Other launchers may deal them out in turn.
        ranks = list(range(rank - local_rank, rank - local_rank + local_size))
    elif convention.rank == "SLURM_PROCID":
        tasks = variables.get("SLURM_GTIDS", "").split(",")
        ranks = [int(task) for task in tasks if task.isascii() and task.isdecimal() and len(task) < 10]
    return [each for each in ranks if 0 <= each < (world_size or 0)]


def _siblings(members: list[Member]) -> list[Process]:
    """The children of the members' parents."""
    parents = dict.fromkeys(member.process.parent for member in members)
    return [child for parent in parents if parent for child in parent.children]


def _zombies_beside(members: list[Member]) -> list[Process]:
    """The members' siblings that have ended, and that ran a program of the same name as one of them."""
    names = {member.process.name for member in members}
    return [each for each in _siblings(members) if each.is_zombie and each.name in names]

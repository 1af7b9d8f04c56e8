"""Finds the processes that are a job's ranks, from the pid of any process above, among or beneath them.

The rank variables alone do not tell. A rank's wrapper and its children have the same ones, and under Slurm
the launcher has some too.
"""

from __future__ import annotations

from dataclasses import dataclass

from hangless.cli._terminal import CommandError
from hangless.cli.status.outside._process import TORCHRUN_VARIABLE, Process
from hangless.cli.status.outside._stacks import BACKWARD, WORK_WAIT, read_threads, waiting_call

# Ranks of one job agree on these.
_JOB_VARIABLES = (
    *(TORCHRUN_VARIABLE, "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)


@dataclass(frozen=True, eq=False)
class Member:
    """The process of one rank. It is the rank's wrapper if there is no Python process beneath that."""

    process: Process
    variables: dict[str, str]
    """The environment that says which rank it is. Empty if none does."""

    @property
    def job(self) -> tuple[object, ...]:
        """What the members of one job have in common."""
        if not self.variables:
            return (self.process.parent,)
        return tuple(self.variables.get(name) for name in _JOB_VARIABLES)


class Search:
    """A search in one reading of the host's processes."""

    def __init__(self, processes: dict[int, Process], py_spy: str) -> None:
        self._processes = processes
        self._py_spy = py_spy

    def job_of(self, given: Process) -> list[Member]:
        """The members of the one job that this process belongs to. Empty if there is none."""
        members = self._beneath(given)
        if not any(member.process.is_python for member in members):
            members = self._started_by_srun(given) or members
        is_within_rank = len(members) <= 1 and all(
            each.process.identity == given.identity for each in members
        )
        may_be_rank = given.identity or given.has_process_group
        # What a spawned rank has started may have rank variables that the rank itself lacks.
        if given.is_from_multiprocessing or (may_be_rank and is_within_rank):
            members = self._around(given) or members
        members = [member for member in members if _has_python(member.job, members)]
        firsts = {member.job: member.process.pid for member in reversed(members)}
        if len(firsts) > 1:
            pids = ", ".join(map(str, sorted(firsts.values())))
            raise CommandError(f"several jobs run beneath process {given.pid}; give the pid of one: {pids}")
        return members

    def _around(self, given: Process) -> list[Member]:
        """The job of the rank that this process is, wraps or serves."""
        related = {*given.ancestors(), *given.family()}
        job: list[Member] = []
        for ancestor in given.ancestors():
            members = self._beneath(ancestor)
            own = next((member for member in members if member.process in related), None)
            if own is None:
                continue
            job = [member for member in members if member.job == own.job]
            is_within_rank = ancestor in own.process.family() or (
                ancestor.identity and ancestor.identity == own.process.identity
            )
            is_wrapper = not ancestor.is_python and len(ancestor.children) == 1
            if len(job) > 1 or not (is_within_rank or is_wrapper):
                break
        return job

    def _started_by_srun(self, given: Process) -> list[Member]:
        """The tasks of an `srun` at or beneath this process. They are children of Slurm's daemon instead."""
        jobs = {each.environment.get("SLURM_JOB_ID") for each in given.family() if each.name == "srun"}
        daemons = [each for each in self._processes.values() if jobs and each.name == "slurmstepd"]
        members = {member.process: member for daemon in daemons for member in self._beneath(daemon)}
        return [each for each in members.values() if each.process.environment.get("SLURM_JOB_ID", "") in jobs]

    def _beneath(self, process: Process) -> list[Member]:
        """The members at and beneath this process, of any job."""
        if process.is_zombie or process.is_helper:
            return []
        if not process.is_python:
            return self._beneath_other_program(process)
        itself = Member(process, process.environment if process.identity else {})
        if TORCHRUN_VARIABLE in process.environment and process.torch_folder:
            return [itself]
        if not process.has_process_group and (spawned := self._spawned_by(process)):
            return spawned
        below = [
            member
            for child in process.children
            if not child.is_from_multiprocessing
            for member in self._beneath(child)
        ]
        if copies := self._with_its_copies(process, below):
            return copies
        if process.has_process_group:
            return [itself]
        is_launcher = len({member.process.identity for member in below}) > 1 or any(
            TORCHRUN_VARIABLE in member.variables.keys() - process.environment.keys() for member in below
        )
        is_wrapper = not process.torch_folder and any(member.process.torch_folder for member in below)
        return below if is_launcher or is_wrapper or not process.identity else [itself]

    def _beneath_other_program(self, process: Process) -> list[Member]:
        """The members beneath a shell, `mpirun` or the like."""
        below = [member for child in process.children for member in self._beneath(child)]
        if not process.identity:
            return below
        if not below:
            return [Member(process, process.environment)]
        # A wrapper may run several programs. The one that looks most like a rank stands for it.
        own = [each for each in below if each.variables and each.process.identity == process.identity]
        others = [each for each in below if each not in own]
        if others or not own:
            return others
        best = max(own, key=_likeness)
        return [best if best.process.is_python else Member(process, process.environment)]

    def _spawned_by(self, parent: Process) -> list[Member]:
        """The ranks that this process has started through `multiprocessing`, as `mp.spawn` does."""
        children = [child for child in parent.children if child.is_from_multiprocessing]
        for child in list(children):
            if "multiprocessing.forkserver" in " ".join(child.command) and child.command != parent.command:
                children += child.children
        return [Member(child, {}) for child in children if not child.is_helper and self._takes_part(child)]

    def _with_its_copies(self, parent: Process, below: list[Member]) -> list[Member]:
        """The members, if this process is local rank 0 and has started the others, as Lightning does."""
        copies = [
            member
            for member in below
            if member.process.script == parent.script
            and member.process.identity != parent.identity
            and member.variables.get("LOCAL_RANK", "0") != "0"
        ]
        if not copies or not self._takes_part(parent):
            return []
        # It has set its own variables after its start, so /proc does not show them.
        variables = copies[0].variables | {"LOCAL_RANK": "0", "RANK": parent.environment.get("RANK", "")}
        return [Member(parent, variables), *copies]

    def _takes_part(self, process: Process) -> bool:
        """Whether a process shows that it is a rank, other than by its variables."""
        if process.has_process_group:
            return True
        threads = read_threads(self._py_spy, process) if process.torch_folder else []
        stack = threads[0].frames if threads else ()
        # A fork has its parent's frames too, so only those since the last start of a process count.
        starts = [index for index, frame in enumerate(stack) if frame.function == "_bootstrap"]
        own = stack[starts[-1] :] if starts else stack
        is_spawned = any(
            frame.function == "_wrap" and frame.file.endswith("/torch/multiprocessing/spawn.py")
            for frame in own
        )
        return is_spawned or waiting_call(stack, process) not in (None, BACKWARD, WORK_WAIT)


def _has_python(job: tuple[object, ...], members: list[Member]) -> bool:
    return any(member.job == job and member.process.is_python for member in members)


def _likeness(member: Member) -> tuple[bool, ...]:
    process = member.process
    return process.has_process_group, bool(process.torch_folder), process.is_python

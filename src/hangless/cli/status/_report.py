"""What `hangless status --json` prints. Fields may be added, but none may go or change its meaning."""

from __future__ import annotations

import functools
from itertools import islice
from typing import Literal

from msgspec import Struct

from hangless.cli.status._jobs import RunningJob
from hangless.cli.status._straggler import Straggler
from hangless.cli.views._similar_ranks import Activity, RankState
from hangless.cli.views._stack_tree import Branch
from hangless.diagnosis.model._job_index import JobIndex, received_at
from hangless.diagnosis.model._needs import Need
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation
from hangless.record._verdict import Cause, Verdict

# The most ranks listed in one `waits_for`. Otherwise the output would grow with the square of the job.
_MAX_AWAITED = 64


class ListedJob(Struct):
    """One job in the list. `pids` holds its ranks on this host."""

    job: str
    world_size: int
    host: str
    pids: dict[int, int]
    command: str
    folder: str | None
    role: str


class Listing(Struct):
    """The output when several jobs are running and none was chosen."""

    jobs: list[ListedJob]


class Call(Struct):
    """A call and the user's line that made it. `number` is its place among the group's collectives."""

    kind: Kind
    group: str | None
    number: int | None
    file: str | None
    line: int | None
    function: str | None


class RankStatus(Struct):
    """What one rank is doing, and for how many seconds. `operation` is the call it waits in, or its last."""

    rank: int
    host: str | None
    pid: int | None
    state: Activity
    seconds: float | None
    operation: Call | None
    waits_for: list[int]
    waits_for_count: int


class StackBranch(Struct):
    """Frames that these ranks share. They continue the nearest earlier branch of lower depth."""

    thread: str
    depth: int
    ranks: list[int]
    frames: list[str]


class JobStatus(Struct, kw_only=True):
    """The output for one job. `source` says whether the monitor answered or the ledgers were read."""

    job: str
    world_size: int
    role: str
    running: bool
    healthy: bool
    source: Literal["monitor", "ledgers"]
    cause: Cause | None
    culprits: tuple[int, ...]
    message: str | None
    ranks: list[RankStatus]
    straggler: Straggler | None
    calls_compared: int
    stacks: list[StackBranch] | None
    warnings: list[str]


def list_job(job: RunningJob) -> ListedJob:
    return ListedJob(
        job.name, job.world_size, job.host, dict(sorted(job.pids.items())), job.command, job.folder, job.role
    )


def open_verdict(job: JobIndex) -> Verdict | None:
    """The first verdict on a group that the ranks have neither left nor replaced by a shrink."""
    views = [view for rank in job.ranks.values() for view in rank.groups]
    shrunk = {view.key for view in views if view.shrunk_to}
    failed = [view for view in views if view.verdict and not view.left and view.key not in shrunk]
    return min(failed, key=received_at).verdict if failed else None


def seconds_in_state(job: JobIndex, state: RankState) -> float | None:
    """How long the rank has been waiting, running or frozen. None in other states, or if it is unknown."""
    rank = job.rank(state.rank)
    if state.wait:
        return state.wait.waited or max(0.0, job.now - state.wait.call.issued_at)
    since = {
        Activity.RUNNING: rank.changed_at,
        Activity.STOPPED: rank.heartbeat_at,
        Activity.GIL: rank.heartbeat_at,
    }.get(state.activity)
    return max(0.0, job.now - since) if since else None


def rank_statuses(job: JobIndex, states: list[RankState]) -> list[RankStatus]:
    awaited = functools.cache(_awaited)  # Thousands of ranks may share one need.
    statuses = []
    for state in states:
        rank = job.rank(state.rank)
        others = awaited(state.wait.need) if state.wait else []
        # A receive from anyone lists the receiver too, but a rank does not wait for itself.
        lists_itself = state.wait is not None and state.wait.need.any_one and len(others) > 1
        first = islice((other for other in others if not lists_itself or other != state.rank), _MAX_AWAITED)
        statuses.append(
            RankStatus(
                rank=state.rank,
                host=rank.host or None,
                pid=rank.pid or None,
                state=state.activity,
                seconds=seconds_in_state(job, state),
                operation=_call(job, state.call) if state.call else None,
                waits_for=list(first),
                waits_for_count=len(others) - 1 if lists_itself else len(others),
            )
        )
    return statuses


def _awaited(need: Need) -> list[int]:
    return sorted({*need.ranks, *need.silent})


def _call(job: JobIndex, call: Operation) -> Call:
    view = job.groups.get(call.group)
    site = call.site
    group = view.title if view else None
    line = (site.file, site.line, site.function) if site else (None, None, None)
    return Call(call.kind, group, None if call.kind in POINT_TO_POINT else call.seq, *line)


def stack_branches(trees: dict[str, list[Branch]]) -> list[StackBranch]:
    """Flatten the trees of stacks into one list, thread after thread."""
    return [
        StackBranch(thread, branch.depth, branch.ranks, [line.text for line in branch.lines])
        for thread, branches in trees.items()
        for branch in branches
    ]

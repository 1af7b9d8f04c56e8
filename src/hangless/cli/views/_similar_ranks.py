"""Says what each rank is doing and whom it waits for, and puts similar ranks together.

A set of ranks that are shown as one is a *cluster*, since "group" means a process group.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation, RankSnapshot
from hangless.record._verdict import Word

# Ranks that are more waits away than this from the end of their chain are not told apart by distance.
_MAX_DISTANCE = 4
_MAX_NAME_LENGTH = 36


class Activity(Word):
    """What a rank is doing. The values appear in `status --json`."""

    RUNNING = "running"
    WAITING = "waiting"
    STOPPED = "stopped"
    GIL = "holding the GIL"
    FAILED = "failed"
    RAISED = "raised"
    EXITED = "exited"
    DEAD = "dead"
    UNREACHABLE = "unreachable"
    UNKNOWN = "no record"


@dataclass(slots=True)
class RankState:
    """One rank's activity. `wait` is set only while that is `WAITING`."""

    rank: int
    activity: Activity
    call: Operation | None
    """The call that it waits in, or else its last."""
    wait: Wait | None


@dataclass(eq=False)
class SimilarRanks:
    """A cluster: ranks that are shown as one, with the texts that describe them together."""

    members: list[RankState]
    awaited: set[int] = field(default_factory=set)
    """The ranks that have yet to make their side of these ranks' calls."""

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]

    @property
    def calls(self) -> list[Operation]:
        return [member.call for member in self.members if member.call]

    @property
    def waits(self) -> list[Wait]:
        return [member.wait for member in self.members if member.wait]

    @property
    def awaited_name(self) -> str:
        among = len(self.members) > 1 and self.awaited <= set(self.ranks)
        return "each other" if among else short_name(self.awaited)

    @property
    def activity(self) -> str:
        return _common_value((str(member.activity) for member in self.members), "various")

    @property
    def action(self) -> str:
        """The members' call with its arguments if they share those, or else as much as they do share."""
        kind = _common_value((str(call.kind) for call in self.calls), "various calls")
        return text.clean(_common_value(map(text.action, self.calls), kind), 60)

    @property
    def line(self) -> str:
        """The user's line that the members' calls came from, or the number of lines if they differ."""
        sites = {call.site for call in self.calls if call.site}
        if len(sites) > 1:
            return text.plural(len(sites), "line")
        return text.line(sites.pop()) if sites else ""

    def place(self, job: JobIndex) -> str:
        """The process group and the operation numbers of the members' calls."""
        views = {call.group: job.groups[call.group] for call in self.calls if call.group in job.groups}
        if len(views) != 1:
            return text.plural(len(views), "group") if views else ""
        numbers = {call.seq for call in self.calls if call.kind not in (*POINT_TO_POINT, Kind.CREATE)}
        [view] = views.values()
        group = text.group(view)
        noun = text.operation(view)
        if len(numbers) > 1:
            return f"{group}, {noun}s {min(numbers)} to {max(numbers)}"
        return f"{group}, {noun} {numbers.pop()}" if numbers else group


def short_name(ranks: Collection[int]) -> str:
    """Name the ranks, briefly even if they are thousands and scattered."""
    whole = text.ranks(ranks)
    if len(whole) <= _MAX_NAME_LENGTH:
        return whole
    first_ranges = text.ranges(ranks).split(", ")[:2]
    return f"{len(ranks)} ranks ({', '.join(first_ranges)}, ...)"


def _common_value(values: Iterable[str], otherwise: str) -> str:
    """The value that all share, `otherwise` if they differ, or "" if there are none."""
    distinct = set(values)
    if len(distinct) > 1:
        return otherwise
    return distinct.pop() if distinct else ""


def rank_states(graph: WaitGraph) -> list[RankState]:
    """The state of every rank of the job, in order, including those that have no record."""
    job = graph.job
    return [_rank_state(graph, job.rank(rank)) for rank in sorted({*range(job.world_size), *job.ranks})]


def _rank_state(graph: WaitGraph, rank: RankSnapshot) -> RankState:
    own = graph.by_rank.get(rank.rank, ())
    # An asynchronous call that nobody awaits holds no rank up, unless it is stuck.
    held = [wait for wait in own if wait.blocking or wait.waited or wait.call.mismatch or graph.job.ended]
    wait = max(held, key=lambda wait: (wait.blocking, bool(wait.need.ranks), wait.waited), default=None)
    activity = _activity(rank, wait)
    if activity is not Activity.WAITING:
        return RankState(rank.rank, activity, rank.operations[-1] if rank.operations else None, None)
    return RankState(rank.rank, activity, wait.call if wait else None, wait)


def _activity(rank: RankSnapshot, wait: Wait | None) -> Activity:
    if rank.left:
        return Activity.RAISED if rank.left.failure else Activity.EXITED
    if rank.death:
        return Activity.DEAD
    if rank.silence:
        return Activity.UNREACHABLE
    if rank.stopped:
        return Activity.STOPPED
    if rank.gil_held:
        return Activity.GIL
    if wait:
        return Activity.WAITING
    if any(view.verdict and not view.left for view in rank.groups):
        return Activity.FAILED
    return Activity.RUNNING if rank.has_ledger else Activity.UNKNOWN


def cluster_ranks(graph: WaitGraph, limit: int, set_apart: Collection[int] = ()) -> list[SimilarRanks]:
    """Divide the ranks into at most `limit` clusters, as finely as that allows.

    The ranks in `set_apart`, usually the culprits, come first, then those that others wait for, then the
    waiters.
    """
    states = rank_states(graph)
    distance = _distances(graph, states, set_apart)
    # Ways to compare calls, from the finest to the coarsest. The first that gives few enough clusters wins.
    call_keys: tuple[Callable[[Operation], Hashable], ...] = (
        lambda call: (call.group, call.seq, call.kind, call.site, _details(call)),
        lambda call: (call.kind, call.site, call.dtype, call.count),
        lambda call: call.kind,
        lambda call: None,
    )
    for call_key in call_keys:
        alike: dict[Hashable, list[RankState]] = {}
        for state in sorted(states, key=lambda state: distance[state.rank]):
            key = distance[state.rank], state.activity, call_key(state.call) if state.call else None
            alike.setdefault(key, []).append(state)
        if len(alike) <= limit:
            break
    parts = list(alike.values())
    if len(parts) > limit:  # Even the coarsest gave too many, so the last cluster takes the rest.
        parts[limit - 1 :] = [[state for part in parts[limit - 1 :] for state in part]]
    return [SimilarRanks(part, _awaited(part)) for part in parts]


def _details(call: Operation) -> Hashable:
    return text.arguments(call), call.signature, call.queued


def _awaited(members: list[RankState]) -> set[int]:
    """The ranks that any of these members waits for."""
    needs = {member.wait.need for member in members if member.wait}
    awaited = {rank for need in needs for rank in (*need.ranks, *need.silent)}
    # A receive from anyone lists its own rank too, and so does a call that its stream has not reached.
    return awaited - {members[0].rank} if len(members) == 1 and len(awaited) > 1 else awaited


def _distances(graph: WaitGraph, states: list[RankState], set_apart: Collection[int]) -> dict[int, int]:
    """For each rank, how many waits lie between it and the end of its chain of waits.

    A chain ends at a rank that is set apart (-1), or that is awaited but does not wait (0). Ranks that reach
    no such end sort last: first those that wait, as in a cycle, then the rest.
    """
    waiting = {state.rank: state.wait.need for state in states if state.wait}
    waiters: dict[Need, list[int]] = {}
    for rank, need in waiting.items():
        waiters.setdefault(need, []).append(rank)
    ends = {rank for need in waiters for rank in (*need.ranks, *need.silent) if rank not in waiting}
    distance = dict.fromkeys(ends, 0) | dict.fromkeys(set_apart, -1)
    queue = sorted(distance)
    for rank in queue:  # Breadth first: the queue grows as it is walked.
        for need in graph.needing.get(rank, ()):
            fresh = [waiter for waiter in waiters.pop(need, ()) if waiter not in distance]
            distance.update(dict.fromkeys(fresh, min(max(distance[rank], 0) + 1, _MAX_DISTANCE)))
            queue += fresh
    for state in states:
        distance.setdefault(state.rank, _MAX_DISTANCE + (1 if state.wait else 2))
    return {state.rank: distance[state.rank] for state in states}

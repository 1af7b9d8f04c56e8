"""The rule for calls that have waited too long.

The rank that a call waits for may itself be waiting, in another group. So the search follows each chain of
waits to the ranks that wait for nobody, and blames those.
"""

from __future__ import annotations

from collections import defaultdict

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._cycles import Waits, find_cycles, stuck
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._root_cause import RootCauses, as_victim
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._lost_ranks import lost_sender
from hangless.diagnosis.rules._stall_text import Limit, Stall, stall_verdict
from hangless.diagnosis.rules._store_host import ranks_at_fault, silent_store_verdict

MIN_WAIT_AT_END = 2.0
"""A job that ends, or is told to stop, was hung if a call had waited this long."""
_MIN_STALL = 0.5
"""A call that has waited this long is stalled, and not merely the last to arrive."""
_LATE_HEARTBEAT_TIMEOUT = 0.8
"""How far past its limit a call waits to learn whether a silence is only a late heartbeat."""

_Node = int | Need
"""A chain of waits passes through ranks and needs in turn."""
_Steps = list[tuple[_Node, Wait]]
"""The nodes that a chain goes on to, each with the wait that leads there."""


def find_stalls(
    graph: WaitGraph, root_causes: RootCauses, allowance: GraceAllowance, findings: Findings, limit: Limit
) -> None:
    """Fails, or warns about, the groups whose calls have waited beyond this limit and any grace."""
    for stall in _Search(graph, root_causes, allowance, findings, limit).run():
        inspect = () if stall.verdict else (*stall.roots, *stall.cycle)
        if limit is Limit.WARNING:
            findings.warn(stall_verdict(graph, allowance, stall, limit), stall.waits, inspect)
        else:
            verdict = stall.verdict or stall_verdict(graph, allowance, stall, limit)
            findings.fail(verdict, {wait.call.group for wait in stall.waits}, stall.waits, inspect)


class _Search:
    """One search of the wait graph for the stalls beyond one limit.

    It takes the most overdue call first, so what it learns of a rank or need holds for the rest.
    """

    def __init__(
        self,
        graph: WaitGraph,
        root_causes: RootCauses,
        allowance: GraceAllowance,
        findings: Findings,
        limit: Limit,
    ) -> None:
        self._graph = graph
        self._job = graph.job
        self._root_causes = root_causes
        self._allowance = allowance
        self._findings = findings
        self._limit = limit
        self._known: dict[_Node, Stall | None] = {}
        """The stall that each visited node belongs to; None if it leads to nobody who is out of time."""

    def run(self) -> list[Stall]:
        closed = self._findings.closed
        warned = self._findings.warned
        late = [
            wait
            for wait in self._graph.waits
            if wait.call.group not in closed
            and not (self._limit is Limit.WARNING and wait.call.group in warned)
            and self._excess(wait) >= 0
            and (self._limit is not Limit.ENDED or self._is_felt(wait))
        ]
        by_group: dict[str, Stall] = {}
        stalls: dict[Stall, None] = {}
        for wait in sorted(late, key=self._excess, reverse=True):
            if wait.need in self._known:
                continue
            if stall := self._follow(wait, by_group):
                stalls[stall] = None
        return [stall for stall in stalls if not self._awaits_heartbeat(stall)]

    def _is_felt(self, wait: Wait) -> bool:
        """Whether the rank needs this call to finish. A job can move while an asynchronous one is pending."""
        own = self._graph.by_rank[wait.rank]
        return wait.call.on_stream or any(w.call.awaited and w.call.group == wait.call.group for w in own)

    def _awaits_heartbeat(self, stall: Stall) -> bool:
        """Whether the verdict is put off, because a host that the stall needs has only just fallen silent."""
        silence = silent_hosts.longest_silence(self._job, silent_hosts.needed_by(stall.waits))
        if silence is None or not silent_hosts.may_be_late_heartbeat(silence) or self._limit is Limit.ENDED:
            return False
        return not self._overdue_by(_LATE_HEARTBEAT_TIMEOUT, stall)

    def _overdue_by(self, seconds: float, stall: Stall) -> bool:
        """Whether the stall is this far beyond its limit and the longest grace that applies."""
        ends = (None, *stall.roots, *silent_hosts.needed_by(stall.waits))
        allowance = max(self._allowance.of(rank, stall.source) for rank in ends)
        return self._excess(stall.source) >= allowance + seconds

    def _allowed(self, wait: Wait) -> float:
        """How long this call may wait under the limit, without graces."""
        if self._limit is Limit.ENDED:
            return MIN_WAIT_AT_END
        if self._limit is Limit.TIMEOUT:
            return wait.call.timeout or float("inf")
        view = self._job.views[wait.call.group].get(wait.rank)
        return view.warn_after if view and view.warn_after is not None else float("inf")

    def _excess(self, wait: Wait) -> float:
        """How far the call is beyond that. It is negative for one that is not."""
        return wait.call.waited - self._allowed(wait) if wait.call.waited > 0 else -1.0

    def _may_be_late(self, rank: int | None, source: Wait) -> bool:
        """Whether a grace still allows this rank to keep the call waiting."""
        return self._limit is not Limit.ENDED and self._excess(source) < self._allowance.of(rank, source)

    def _follow(self, source: Wait, by_group: dict[str, Stall]) -> Stall | None:
        """The stall that this overdue call belongs to; None if all that it waits for still have time.

        A chain that meets an earlier stall, or starts in one of its groups, is added to that stall.
        """
        found = Stall(source)
        earlier_stall = by_group.get(source.call.group)
        has_time = False  # Whether any chain ends at a rank or call that still has time.
        ends: list[_Node] = []  # Where a chain meets someone out of time, or an earlier stall.
        blocked: Waits = {}
        predecessors: dict[_Node, list[_Node]] = defaultdict(list)

        # Forwards from the call, breadth first.
        queue: _Steps = [(source.need, source)]
        for node, via in queue:
            if node in self._known:
                if self._known[node]:
                    earlier_stall = earlier_stall or self._known[node]
                    ends.append(node)
                else:
                    has_time = True
                continue
            if isinstance(node, Need):
                steps = self._from_need(via, found)
            else:
                steps = self._from_rank(node, via, found)
            if steps is None:
                has_time = True
                continue
            if not steps:
                ends.append(node)
            elif isinstance(node, int):
                blocked[node] = [wait for _, wait in steps]
            for step, wait in steps:
                if step not in predecessors and step is not source.need:
                    queue.append((step, wait))
                predecessors[step].append(node)

        if has_time and source.need.any_one:  # One sender is enough, and one may yet come.
            ends = []
        elif not ends and not has_time:
            # A cycle that could not be shown to be steady, as when another thread keeps making calls.
            found.cycle = next(iter(find_cycles(stuck(blocked, every=False))), {})
            ends = list(found.cycle)

        # Backwards from the ends: only the nodes that lead to one are part of the stall.
        chain = set(ends)
        trail = list(chain)
        for node in trail:
            fresh = [earlier for earlier in predecessors[node] if earlier not in chain]
            chain.update(fresh)
            trail += fresh

        stall = (earlier_stall or found) if chain else None
        new = [node for node, _ in queue if node not in self._known]
        self._known.update({node: stall if node in chain else None for node in new})
        if stall is not None:
            stall.roots.update(found.roots)
            for node in new:
                if isinstance(node, Need) and node in chain:
                    stall.waits += node.waits
                    by_group.setdefault(node.waits[0].call.group, stall)
        return stall

    def _from_need(self, wait: Wait, found: Stall) -> _Steps | None:
        """The steps from this wait's need to the ranks that hold it up.

        Empty if the chain ends here, in which case `found` is told why. None if the need still has time.
        """
        need = wait.need
        if need.any_one and (verdict := lost_sender(self._job, self._root_causes, [wait])):
            if any(self._may_be_late(rank, found.source) for rank in need.ranks):
                return None
            found.verdict = found.verdict or verdict
            return []
        if self._limit is not Limit.WARNING and (verdict := silent_store_verdict(self._job, wait)):
            found.verdict = found.verdict or verdict
            return []
        # With a sender that cannot be seen, a receive from anyone is no evidence against the others.
        if need.ranks and not (need.any_one and need.silent):
            others = [rank for rank in need.ranks if not need.any_one or rank != wait.rank]
            others = ranks_at_fault(self._job, wait, others)
            # Messages on streams share a need, and the text should name one that is for this rank.
            by_peer = {w.call.peer: w for w in reversed(need.waits)} if need.is_uncertain else {}
            return [(rank, by_peer.get(rank, wait)) for rank in others or need.ranks]
        if frozen := [rank for rank in need.present if self._job.frozen(rank)]:
            return [(rank, wait) for rank in frozen]
        if in_graphs := self._graph.in_same_graphs(wait):
            return [(other.need, other) for other in in_graphs]
        awaited = (None, *need.ranks, *need.present, *need.silent)
        if any(self._may_be_late(rank, found.source) for rank in awaited) or self._is_arriving(wait):
            return None
        found.all_entered = found.all_entered or wait
        return []

    def _is_arriving(self, wait: Wait) -> bool:
        """Whether a rank has only just entered the call, so that the data may be about to move."""
        enough = min(self._allowed(wait), _MIN_STALL)
        for call in filter(None, wait.need.present.values()):
            # An engine that never polls the call leaves its `waited` at 0, which must not count for ever.
            is_recent = self._job.now < call.issued_at + 2 * _MIN_STALL or self._excess(wait) < _MIN_STALL
            if call.waited < enough and is_recent:
                return True
        return False

    def _from_rank(self, rank: int, via: Wait, found: Stall) -> _Steps | None:
        """The steps from a rank, which `via` waits for, to the needs that it waits for in turn.

        Empty if the chain ends here, in which case `found` is told why. None if the rank still has time.
        """
        job = self._job
        state = job.rank(rank)
        closed = self._findings.closed
        if rank in job.gone(via.call.group):
            # Its data may yet be in the buffer; the engine's next poll of the call settles that.
            root_cause = (
                self._root_causes.of_gone(rank, via.call.group) if self._limit is Limit.ENDED else None
            )
            found.verdict = found.verdict or (root_cause.verdict if root_cause else None)
            return [] if root_cause and root_cause.verdict else None
        own = [] if job.frozen(rank) else self._graph.in_the_way(rank, via.need)
        # A rank that is busy elsewhere is often caught in a short wait, which explains nothing.
        allowed = self._allowed(found.source)
        enough = min(allowed / 2, max(_MIN_STALL, allowed / 20))
        failing = [closed[wait.call.group] for wait in own if wait.call.group in closed]
        onward = [wait for wait in own if wait.waited >= enough and wait.call.group not in closed]
        if any(grace.ended_at is None for grace in state.graces) and self._may_be_late(rank, found.source):
            return None
        if onward and not failing:
            return [(wait.need, wait) for wait in onward]
        awaits_verdict = bool(failing) and not any(failing)  # The groups that it waits in are only held.
        if awaits_verdict or self._may_be_late(rank, found.source):
            return None
        received = None if job.frozen(rank) else as_victim(state, gone=False)
        if verdict := next(filter(None, failing), received.verdict if received else None):
            found.verdict = found.verdict or verdict
        else:
            found.roots[rank] = via
        return []

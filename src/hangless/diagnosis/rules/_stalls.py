"""Calls that have waited too long: follow each chain of waits to the ranks that wait for nobody."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model import _silent_hosts as silent_hosts
from hangless.diagnosis.model._cycles import Waits, knots, stuck
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._root_cause import RootCauses, as_victim
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._lost_ranks import lost_sender
from hangless.diagnosis.rules._stall_text import MIN_WAIT_AT_END, Limit, Stall, stall_verdict

_MIN_STALL = 0.5  # A call that has waited this long is not merely the last to arrive.
_LATE_HEARTBEAT_TIMEOUT = (
    0.8  # How far past its limit a call waits to learn whether a silence is only a late beat.
)


def find_stalls(
    graph: WaitGraph, root_causes: RootCauses, allowance: GraceAllowance, findings: Findings, limit: Limit
) -> None:
    for stall in _Search(graph, root_causes, allowance, findings, limit).run():
        inspect = () if stall.verdict else (*stall.roots, *stall.cycle)
        if limit is Limit.WARNING:
            findings.warn(stall_verdict(graph, allowance, stall, limit), stall.waits, inspect)
        else:
            verdict = stall.verdict or stall_verdict(graph, allowance, stall, limit)
            findings.fail(verdict, {wait.call.group for wait in stall.waits}, stall.waits, inspect)


class _Search:
    """Takes the most overdue call first, so what it learns of a rank or need holds for the rest."""

    def __init__(
        self,
        graph: WaitGraph,
        root_causes: RootCauses,
        allowance: GraceAllowance,
        findings: Findings,
        limit: Limit,
    ) -> None:
        self._graph, self._job = graph, graph.job
        self._root_causes, self._allowance, self._findings, self._limit = (
            root_causes,
            allowance,
            findings,
            limit,
        )
        self._known: dict[int | Need, Stall | None] = {}
        """Where each leads. None: to nobody who is out of time."""

    def run(self) -> list[Stall]:
        closed, warned = self._findings.closed, self._findings.warned
        late = [
            wait
            for wait in self._graph.waits
            if wait.call.group not in closed
            and not (self._limit is Limit.WARNING and wait.call.group in warned)
            and self._excess(wait) >= 0
        ]
        by_group: dict[str, Stall] = {}
        stalls: dict[Stall, None] = {}
        for wait in sorted(late, key=self._excess, reverse=True):
            if wait.need not in self._known and (stall := self._follow(wait, by_group)):
                stalls[stall] = None
        return [stall for stall in stalls if not self._awaits_heartbeat(stall)]

    def _awaits_heartbeat(self, stall: Stall) -> bool:
        silence = silent_hosts.longest_silence(self._job, silent_hosts.needed_by(stall.waits))
        if silence is None or not silent_hosts.may_be_late_heartbeat(silence) or self._limit is Limit.ENDED:
            return False
        return not self._overdue_by(_LATE_HEARTBEAT_TIMEOUT, stall)

    def _overdue_by(self, seconds: float, stall: Stall) -> bool:
        ends = (None, *stall.roots, *silent_hosts.needed_by(stall.waits))
        allowance = max(self._allowance.of(rank, stall.source) for rank in ends)
        return self._excess(stall.source) >= allowance + seconds

    def _allowed(self, wait: Wait) -> float:
        if self._limit is Limit.ENDED:
            return MIN_WAIT_AT_END
        if self._limit is Limit.TIMEOUT:
            return wait.call.timeout or float("inf")
        view = self._job.views[wait.call.group].get(wait.rank)
        return view.warn_after if view and view.warn_after is not None else float("inf")

    def _excess(self, wait: Wait) -> float:
        return wait.call.waited - self._allowed(wait) if wait.call.waited > 0 else -1.0

    def _may_be_late(self, rank: int | None, source: Wait) -> bool:
        return self._limit is not Limit.ENDED and self._excess(source) < self._allowance.of(rank, source)

    def _follow(self, source: Wait, by_group: dict[str, Stall]) -> Stall | None:
        found = Stall(source)
        blocked: Waits = {}
        before: dict[int | Need, list[int | Need]] = defaultdict(list)
        ends: list[int | Need] = []  # Where a chain meets someone out of time, or an earlier stall.
        joined, has_time = by_group.get(source.call.group), False
        queue: list[tuple[int | Need, Wait]] = [(source.need, source)]
        for node, via in queue:
            if node in self._known:
                joined = joined or self._known[node]
                ends += [node] if self._known[node] else []
                has_time = has_time or not self._known[node]
                continue
            steps = (
                self._from_need(via, found) if isinstance(node, Need) else self._from_rank(node, via, found)
            )
            if steps is None:
                has_time = True
            elif not steps:
                ends.append(node)
            elif isinstance(node, int):
                blocked[node] = [wait for _, wait in steps]
            for step, wait in steps or ():
                if step not in before and step is not source.need:
                    queue.append((step, wait))
                before[step].append(node)

        if has_time and source.need.any_one:
            ends = []
        elif not ends and not has_time:
            # A cycle that could not be shown to be steady, as when another thread keeps making calls.
            found.cycle = next(iter(knots(stuck(blocked, every=False))), {})
            ends = list(found.cycle)
        chain = dict.fromkeys(ends)
        for node in (trail := list(chain)):
            fresh = [earlier for earlier in before[node] if earlier not in chain]
            chain.update(dict.fromkeys(fresh))
            trail += fresh

        stall = (joined or found) if chain else None
        new = [node for node, _ in queue if node not in self._known]
        self._known.update({node: stall if node in chain else None for node in new})
        if stall is not None:
            stall.roots.update(found.roots)
            for node in new:
                if isinstance(node, Need) and node in chain:
                    stall.waits += node.waits
                    by_group.setdefault(node.waits[0].call.group, stall)
        return stall

    # The next two return the steps onward: none at someone out of time, None where there is time.

    def _from_need(self, wait: Wait, found: Stall) -> list[tuple[int | Need, Wait]] | None:
        need = wait.need
        if need.any_one and (verdict := lost_sender(self._job, self._root_causes, [wait])):
            if any(self._may_be_late(rank, found.source) for rank in need.ranks):
                return None
            found.verdict = found.verdict or verdict
            return []
        # With a sender that cannot be seen, a receive from anyone is no evidence against the others.
        if need.ranks and not (need.any_one and need.unseen):
            others = [rank for rank in need.ranks if not need.any_one or rank != wait.rank]
            # Messages on streams share a need, and the text should name one that is for this rank.
            by_peer = {w.call.peer: w for w in reversed(need.waits)} if need.is_uncertain else {}
            return [(rank, by_peer.get(rank, wait)) for rank in others or need.ranks]
        if frozen := [rank for rank in need.present if self._job.frozen(rank)]:
            return [(rank, wait) for rank in frozen]
        awaited = (None, *need.ranks, *need.present, *need.unseen)
        if any(self._may_be_late(rank, found.source) for rank in awaited) or any(self._arriving(wait)):
            return None
        found.all_entered = found.all_entered or wait
        return []

    def _arriving(self, wait: Wait) -> Iterator[bool]:
        enough = min(self._allowed(wait), _MIN_STALL)
        for call in filter(None, wait.need.present.values()):
            # The second test is for an engine that never even looks at the call.
            yield call.waited < enough and (
                self._job.now < call.issued_at + 2 * _MIN_STALL or self._excess(wait) < _MIN_STALL
            )

    def _from_rank(self, rank: int, via: Wait, found: Stall) -> list[tuple[int | Need, Wait]] | None:
        job, state, closed = self._job, self._job.rank(rank), self._findings.closed
        if rank in job.gone(via.call.group):
            # Its data may yet be in the buffer; the next look at the call settles that.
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
        if self._may_be_late(rank, found.source) or (failing and not any(failing)):
            return None
        received = None if job.frozen(rank) else as_victim(state, gone=False)
        if verdict := next(filter(None, failing), received.verdict if received else None):
            found.verdict = found.verdict or verdict
        else:
            found.roots[rank] = via
        return []

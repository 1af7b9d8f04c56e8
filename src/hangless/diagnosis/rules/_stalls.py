"""Calls that have waited too long: follow each chain of waits to the ranks that wait for nobody."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangless.diagnosis._findings import Findings
from hangless.diagnosis.model import _silent_hosts as unseen
from hangless.diagnosis.model._cycles import Waits, knots, stuck
from hangless.diagnosis.model._grace import GraceAllowance
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._root_cause import RootCauses, victim
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.diagnosis.rules._lost_ranks import lost_sender
from hangless.diagnosis.rules._stall_text import ENDED_AFTER, Limit, Stall, word

_SETTLE = 0.5  # A call that has waited this long is not merely the last to arrive.
_AWAIT_BEAT = 0.8  # How far past its limit a call waits to learn whether a silence is only a late beat.


def find_stalls(
    graph: WaitGraph, origins: RootCauses, credit: GraceAllowance, docket: Findings, limit: Limit
) -> None:
    for stall in _Search(graph, origins, credit, docket, limit).run():
        inspect = () if stall.verdict else (*stall.roots, *stall.knot)
        if limit is Limit.WARNING:
            docket.warn(word(graph, credit, stall, limit), stall.waits, inspect)
        else:
            verdict = stall.verdict or word(graph, credit, stall, limit)
            docket.fail(verdict, {wait.call.group for wait in stall.waits}, stall.waits, inspect)


class _Search:
    """Takes the most overdue call first, so what it learns of a rank or need holds for the rest."""

    def __init__(
        self, graph: WaitGraph, origins: RootCauses, credit: GraceAllowance, docket: Findings, limit: Limit
    ) -> None:
        self._graph, self._job = graph, graph.job
        self._origins, self._credit, self._docket, self._limit = origins, credit, docket, limit
        self._known: dict[int | Need, Stall | None] = {}
        """Where each leads. None: to nobody who is out of time."""

    def run(self) -> list[Stall]:
        closed, warned = self._docket.closed, self._docket.warned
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
        return [stall for stall in stalls if not self._awaits_a_beat(stall)]

    def _awaits_a_beat(self, stall: Stall) -> bool:
        silence = unseen.longest_silence(self._job, unseen.needed_by(stall.waits))
        if silence is None or not unseen.is_too_fresh(silence) or self._limit is Limit.ENDED:
            return False
        return not self._overdue_by(_AWAIT_BEAT, stall)

    def _overdue_by(self, seconds: float, stall: Stall) -> bool:
        ends = (None, *stall.roots, *unseen.needed_by(stall.waits))
        credit = max(self._credit.of(rank, stall.source) for rank in ends)
        return self._excess(stall.source) >= credit + seconds

    def _allowed(self, wait: Wait) -> float:
        if self._limit is Limit.ENDED:
            return ENDED_AFTER
        if self._limit is Limit.TIMEOUT:
            return wait.call.timeout or float("inf")
        view = self._job.views[wait.call.group].get(wait.rank)
        return view.warn_after if view and view.warn_after is not None else float("inf")

    def _excess(self, wait: Wait) -> float:
        return wait.call.waited - self._allowed(wait) if wait.call.waited > 0 else -1.0

    def _excused(self, rank: int | None, source: Wait) -> bool:
        return self._limit is not Limit.ENDED and self._excess(source) < self._credit.of(rank, source)

    def _follow(self, source: Wait, by_group: dict[str, Stall]) -> Stall | None:
        found = Stall(source)
        blocked: Waits = {}
        before: dict[int | Need, list[int | Need]] = defaultdict(list)
        ends: list[int | Need] = []  # Where a chain meets someone out of time, or an earlier stall.
        joined, patient = by_group.get(source.call.group), False
        queue: list[tuple[int | Need, Wait]] = [(source.need, source)]
        for node, via in queue:
            if node in self._known:
                joined = joined or self._known[node]
                ends += [node] if self._known[node] else []
                patient = patient or not self._known[node]
                continue
            steps = (
                self._from_need(via, found) if isinstance(node, Need) else self._from_rank(node, via, found)
            )
            if steps is None:
                patient = True
            elif not steps:
                ends.append(node)
            elif isinstance(node, int):
                blocked[node] = [wait for _, wait in steps]
            for step, wait in steps or ():
                if step not in before and step is not source.need:
                    queue.append((step, wait))
                before[step].append(node)

        if patient and source.need.any_one:
            ends = []
        elif not ends and not patient:
            # A cycle that could not be shown to be steady, as when another thread keeps making calls.
            found.knot = next(iter(knots(stuck(blocked, every=False))), {})
            ends = list(found.knot)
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
        if need.any_one and (verdict := lost_sender(self._job, self._origins, [wait])):
            if any(self._excused(rank, found.source) for rank in need.ranks):
                return None
            found.verdict = found.verdict or verdict
            return []
        # With a sender that cannot be seen, a receive from anyone is no evidence against the others.
        if need.ranks and not (need.any_one and need.unseen):
            others = [rank for rank in need.ranks if not need.any_one or rank != wait.rank]
            # Messages on streams share a need, and the text should name one that is for this rank.
            by_peer = {w.call.peer: w for w in reversed(need.waits)} if need.unsure else {}
            return [(rank, by_peer.get(rank, wait)) for rank in others or need.ranks]
        if frozen := [rank for rank in need.present if self._job.frozen(rank)]:
            return [(rank, wait) for rank in frozen]
        awaited = (None, *need.ranks, *need.present, *need.unseen)
        if any(self._excused(rank, found.source) for rank in awaited) or any(self._arriving(wait)):
            return None
        found.jammed = found.jammed or wait
        return []

    def _arriving(self, wait: Wait) -> Iterator[bool]:
        enough = min(self._allowed(wait), _SETTLE)
        for call in filter(None, wait.need.present.values()):
            # The second test is for an engine that never even looks at the call.
            yield call.waited < enough and (
                self._job.now < call.issued_at + 2 * _SETTLE or self._excess(wait) < _SETTLE
            )

    def _from_rank(self, rank: int, via: Wait, found: Stall) -> list[tuple[int | Need, Wait]] | None:
        job, state, closed = self._job, self._job.rank(rank), self._docket.closed
        if rank in job.gone(via.call.group):
            # Its data may yet be in the buffer; the next look at the call settles that.
            origin = self._origins.of_gone(rank, via.call.group) if self._limit is Limit.ENDED else None
            found.verdict = found.verdict or (origin.verdict if origin else None)
            return [] if origin and origin.verdict else None
        own = [] if job.frozen(rank) else self._graph.in_the_way(rank, via.need)
        # A rank that is busy elsewhere is often caught in a short wait, which explains nothing.
        allowed = self._allowed(found.source)
        enough = min(allowed / 2, max(_SETTLE, allowed / 20))
        failing = [closed[wait.call.group] for wait in own if wait.call.group in closed]
        onward = [wait for wait in own if wait.waited >= enough and wait.call.group not in closed]
        if any(grace.ended_at is None for grace in state.graces) and self._excused(rank, found.source):
            return None
        if onward and not failing:
            return [(wait.need, wait) for wait in onward]
        if self._excused(rank, found.source) or (failing and not any(failing)):
            return None
        told = None if job.frozen(rank) else victim(state, gone=False)
        if verdict := next(filter(None, failing), told.verdict if told else None):
            found.verdict = found.verdict or verdict
        else:
            found.roots[rank] = via
        return []

"""Who waits for whom, across all groups.

A rank has waits, a wait has one need, and a need lists ranks. All ranks in the same collective
share its need, which keeps the graph linear in ranks and calls.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Need, Wait
from hangless.diagnosis.model._stream_waits import stream_waits
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation, RankSnapshot


class WaitGraph:
    """The pending calls of a job, linked to the ranks that they wait for."""

    def __init__(self, job: JobIndex) -> None:
        self.job = job
        self.waits: list[Wait] = []
        self.by_rank: dict[int, list[Wait]] = defaultdict(list)
        """By rank, its own waits."""
        self.needing: dict[int, list[Need]] = defaultdict(list)
        """By rank, the needs that list it."""
        self._shared: dict[tuple[str, int | None], Need] = {}
        """By group and `seq`. Under None is the need of the group's receives from anyone."""
        self._to_peer: dict[tuple[str, Kind, int, int | None, int], Operation] = {}
        """Pending sends and receives by group, kind, rank, peer and tag."""
        self._sent_to: dict[tuple[str, int, int], tuple[int, Operation]] = {}
        """A pending send and its sender by group, destination and tag, for receives from anyone."""

        pending = {
            rank: [call for call in calls if call.group in job.groups and rank not in job.gone(call.group)]
            for rank, calls in job.pending.items()
            if not job.ranks[rank].silence
        }
        on_streams: dict[int, list[Operation]] = {}
        if job.cuda_parts:
            for rank, calls in pending.items():
                on_streams[rank] = [call for call in calls if call.on_stream]
                calls[:] = [call for call in calls if not call.on_stream]
        # All ranks are indexed first, since the need of a send or receive depends on its peer's calls.
        for rank, calls in pending.items():
            for call in calls:
                if call.kind in POINT_TO_POINT:
                    self._to_peer[call.group, call.kind, rank, call.partner, call.tag] = call
                    if call.kind is Kind.SEND and call.peer is not None:
                        self._sent_to[call.group, call.peer, call.tag] = rank, call
        for rank, calls in pending.items():
            self._add(job.ranks[rank], calls)
        for wait in stream_waits(job, on_streams):
            self._link(wait)

    def _add(self, rank: RankSnapshot, calls: list[Operation]) -> None:
        """Adds the waits for a rank's pending CPU calls."""
        oldest: dict[str, Operation] = {}
        for call in calls:
            if call.kind in POINT_TO_POINT:
                if not call.awaited:  # It may have been posted long before anyone needs it.
                    continue
                need = self._transfer(rank.rank, call)
                blocked_at = call.blocked_at
                waited = call.waited
                if call.error and not need.silent:  # Gloo closes all connections when one of them breaks.
                    need.silent = self.job.silent_members(call.group)
                if call.timed_waiters and not waited:  # The engine does not count such waits.
                    waited = max(0.0, blocked_at - rank.changed_at)
            else:
                head = oldest.setdefault(call.group, call)
                need = self._collective(call.group, call.seq)
                # The engine polls only a group's oldest collective.
                blocked_at = max(head.blocked_at, call.blocked_at)
                waited = max(head.waited, call.waited)
            self._link(Wait(rank.rank, call, need, blocked_at, waited))

    def _link(self, wait: Wait) -> None:
        need = wait.need
        if not need.waits:
            for needed in need.ranks:
                self.needing[needed].append(need)
        need.waits.append(wait)
        self.waits.append(wait)
        self.by_rank[wait.rank].append(wait)

    def _collective(self, key: str, seq: int) -> Need:
        """The need that all ranks in this collective share."""
        if (key, seq) not in self._shared:
            job = self.job
            members = job.groups[key].members
            if silent := job.silent_members(key):
                members = tuple(m for m in members if m not in job.silences or m in job.gone(key))
            need = Need(tuple(member for member in members if job.issued(member, key) < seq), silent=silent)
            if not need.ranks:
                calls = job.calls[key][seq]
                need.present = {m: calls.get(m) for m in members if job.completed(m, key) < seq}
            self._shared[key, seq] = need
        return self._shared[key, seq]

    def _transfer(self, rank: int, call: Operation) -> Need:
        """The need of a send or receive."""
        key = call.group
        peer = call.partner
        if peer is None:  # A receive from anyone.
            if offer := self._sent_to.get((key, rank, call.tag)):
                sender, send = offer
                return Need((), present={sender: send})
            if (key, None) not in self._shared:
                gone = self.job.gone(key)
                live = tuple(member for member in self.job.groups[key].members if member not in gone)
                changes = (self.job.rank(member).changed_at for member in live)
                since = max([*gone.values(), *changes])
                self._shared[key, None] = Need(
                    live, any_one=True, silent=self.job.silent_members(key), since=since
                )
            return self._shared[key, None]
        if peer in self.job.silences and peer not in self.job.gone(key):
            return Need((), silent=(peer,))
        kind = Kind.RECV if call.kind is Kind.SEND else Kind.SEND
        other = self._to_peer.get((key, kind, peer, rank, call.tag))
        other = other or self._to_peer.get((key, kind, peer, None, call.tag))
        if other or call.matched is not None:
            return Need((), present={peer: other})
        return Need((peer,), since=self.job.rank(peer).changed_at)

    def waits_behind(self, ranks: Iterable[int], failed: Collection[str]) -> list[Wait]:
        """The waits that these blocked ranks hold up, directly or through others, outside failed groups."""
        stuck = set(ranks)
        queue = sorted(stuck)
        found: list[Wait] = []
        # For each need met so far, the ranks that could still satisfy it. Only `any_one` leaves any.
        alternatives: dict[Need, set[int]] = {}
        for rank in queue:  # It grows meanwhile.
            for need in self.needing[rank]:
                if need.waits[0].call.group in failed:
                    continue
                seen = need in alternatives
                if not seen:
                    alternatives[need] = set(need.ranks) if need.any_one else set()
                alternatives[need].discard(rank)
                if len(alternatives[need]) > 1 or (seen and not need.any_one):
                    continue
                for wait in need.waits:
                    # The last one left may be the waiting rank, which is no help to itself.
                    is_held_up = alternatives[need] <= {wait.rank}
                    if not (wait.call.awaited and is_held_up) or wait.blocked_at < need.since:
                        continue
                    found.append(wait)
                    if wait.rank not in stuck and self.blocks_its_rank(wait):
                        stuck.add(wait.rank)
                        queue.append(wait.rank)
        return list(dict.fromkeys(found))

    def in_the_way(self, rank: int, need: Need) -> list[Wait]:
        """This rank's own waits that may keep it from meeting the need."""
        own = self.by_rank[rank]
        if rank not in need.queued:
            return [wait for wait in own if wait.may_block]
        started = [wait for wait in own if wait.call.on_stream and not wait.call.queued]
        if known := [wait for wait in started if wait.call.id == need.blocking_call_id(rank)]:
            return known
        # The engine does not see one stream wait for another, so any earlier call may be in the way.
        queued = need.queued[rank]
        if self.job.ranks[rank].sampled_at:  # A watched call gets its id only when it is copied.
            return [wait for wait in started if wait.may_block and wait.call.issued_at < queued.issued_at]
        return [wait for wait in started if wait.may_block and wait.call.id < queued.id]

    def in_same_graphs(self, wait: Wait) -> list[Wait]:
        """For a call that all ranks have reached, their unmet waits that may be in the same replay."""
        job = self.job
        key = wait.call.group
        return [
            other
            for rank in wait.need.present
            if job.has_unseen_calls(rank, key)
            for other in self.by_rank[rank]
            if other.need.ranks and other.call.group != key and not other.call.queued
            if job.has_unseen_calls(rank, other.call.group)
        ]

    def blocks_its_rank(self, wait: Wait) -> bool:
        """Whether a stream may be blocked on it, or a thread with no sign that another is making calls."""
        if wait.call.on_stream:
            return wait.may_block
        rank = self.job.ranks[wait.rank]
        quiet = wait.blocked_at > rank.changed_at or wait.call is rank.operations[-1]
        return wait.call.waiters > 0 and quiet

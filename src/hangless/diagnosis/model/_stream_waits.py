"""What calls on CUDA streams wait for.

The host only enqueues such a call. So a rank has arrived only once its stream has reached the call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Need, Wait
from hangless.record._snapshot import POINT_TO_POINT, Kind, Operation

STREAM_SETTLE_DELAY = 1.0
"""A started call that needs nothing more from other ranks is seen to finish within this time.

Until it has waited so long, a call on a stream is no evidence of a fault.
"""

_ByRank = dict[int, list[Operation]]


def stream_waits(job: JobIndex, pending: _ByRank) -> Iterator[Wait]:
    """The waits for these pending calls: one for each rank's collectives in a group, and one for each
    message.
    """
    collectives: dict[str, _ByRank] = defaultdict(dict)
    messages: dict[str, _ByRank] = defaultdict(dict)
    for rank, calls in pending.items():
        for call in calls:
            kept = messages if call.kind in POINT_TO_POINT else collectives
            kept[call.group].setdefault(rank, []).append(call)
    for key, by_rank in collectives.items():
        heads = {rank: _head(calls) for rank, calls in by_rank.items()}
        needs = {seq: _collective(job, key, seq, heads) for seq in {head.seq for head in heads.values()}}
        yield from (_wait(rank, head, needs[head.seq]) for rank, head in heads.items())
    for key, by_rank in messages.items():
        yield from _Messages(job, key, by_rank).waits()


def _wait(rank: int, call: Operation, need: Need) -> Wait:
    return Wait(rank, call, need, call.blocked_at, call.waited)


def _head(calls: list[Operation]) -> Operation:
    """The oldest of a rank's pending collectives in a group, with the waiters and the first error of them
    all.

    They run in order, so whatever waits for one of them waits for the oldest.
    """
    if len(calls) == 1:
        return calls[0]
    broken = next((call for call in calls if call.error and not call.mismatch), calls[0])
    return replace(
        calls[0],
        waiters=sum(call.waiters for call in calls),
        timed_waiters=sum(call.timed_waiters for call in calls),
        has_future=any(call.has_future for call in calls),
        polled=any(call.polled for call in calls),
        error=broken.error,
        error_at=broken.error_at,
    )


def _collective(job: JobIndex, key: str, seq: int, heads: dict[int, Operation]) -> Need:
    """The need of one collective. `heads` has each rank's oldest pending collective in the group."""
    members = [m for m in job.groups[key].members if m not in job.silences or m in job.gone(key)]
    queued = {
        rank: head
        for rank, head in heads.items()
        if job.issued(rank, key) >= seq and (head.seq < seq or (head.seq == seq and head.queued))
    }
    missing = tuple(member for member in members if member in queued or job.issued(member, key) < seq)
    need = Need(missing, silent=job.silent_members(key), queued=queued)
    if not missing:
        need.present = {m: job.calls[key][seq].get(m) for m in members if job.completed(m, key) < seq}
    return need


class _Messages:
    """The pending sends and receives of one group on CUDA streams.

    Those of a batch stay pending until the last has moved, and no record says which have. So a rank's started
    ones share a need, with those of the ranks that have started the other side of any.

    A call that was launched alone, and lacks its other side, is known to need its peer. It gets a need of
    its own.
    """

    def __init__(self, job: JobIndex, key: str, pending: _ByRank) -> None:
        self._job = job
        self._key = key
        self._pending = pending
        self._first: dict[tuple[Kind, int | None, int | None], Operation] = {}
        """By kind, rank and peer, the oldest started call, or else the oldest queued one."""
        for rank, calls in pending.items():
            for call in sorted(calls, key=lambda call: call.queued):
                self._first.setdefault((call.kind, rank, call.peer), call)

    def waits(self) -> Iterator[Wait]:
        started: _ByRank = {}
        for rank, calls in self._pending.items():
            for call in (call for call in calls if call.awaited):
                if call.queued:  # It waits for its own stream, not yet for a peer.
                    yield _wait(rank, call, Need(()))
                elif _was_launched_alone(call) and not _has_started(self._other_side(rank, call)):
                    yield from self._take_connected({rank: [call]})
                else:
                    started.setdefault(rank, []).append(call)
        while started:
            yield from self._take_connected(started)

    def _other_side(self, rank: int, call: Operation) -> Operation | None:
        """The peer's pending call that is next to be matched with this one."""
        kind = Kind.RECV if call.kind is Kind.SEND else Kind.SEND
        return self._first.get((kind, rank if call.peer is None else call.peer, rank))

    def _take_connected(self, started: _ByRank) -> list[Wait]:
        """Takes out of `started` one set of ranks that exchange messages, and returns their waits.

        The calls that lack their other side come first.
        """
        job = self._job
        gone = job.gone(self._key)
        need = Need(())
        silent: set[int] = set()
        lacking: list[Wait] = []
        others: list[Wait] = []
        batches = [started.popitem()]
        for rank, calls in batches:  # It grows meanwhile.
            for call in calls:
                peer = rank if call.peer is None else call.peer
                other = self._other_side(rank, call)
                is_silent = peer in job.silences and peer not in gone
                is_present = _has_started(other)
                if is_silent or is_present:
                    others.append(_wait(rank, call, need))
                else:
                    lacking.append(_wait(rank, call, need))
                if call.error:  # Any silent member may have caused it.
                    silent.update(job.silent_members(self._key))
                elif is_silent:
                    silent.add(peer)
                if other and is_present:
                    need.present[peer] = other
                    if peer in started and other.awaited:
                        batches.append((peer, started.pop(peer)))
                elif other:
                    need.queued[peer] = other
        missing = {wait.rank if wait.call.peer is None else wait.call.peer for wait in lacking}
        may_be_in_graph = any(job.has_unseen_calls(peer, self._key) for peer in missing)
        need.is_uncertain = len(missing) > 1 or bool(need.present or silent) or may_be_in_graph
        # A gone peer may have done its part, so it counts only if no other is missing.
        need.ranks = tuple(sorted(missing.difference(gone) or missing))
        need.silent = tuple(sorted(silent))
        need.since = max((job.rank(r).changed_at for r in need.ranks if r not in need.queued), default=0.0)
        return lacking + others


def _was_launched_alone(message: Operation) -> bool:
    """NCCL has no tags, so a message's record uses the field for this."""
    return bool(message.tag)


def _has_started(call: Operation | None) -> bool:
    return call is not None and not call.queued


def may_have_done_its_part(job: JobIndex, wait: Wait, rank: int) -> bool:
    """Whether this call on a stream may still finish, although that rank is gone.

    A send can end before its receive, and a rank can leave before it sees a call end. So a rank that left
    cleanly is blamed only once nothing else explains the wait.
    """
    call = wait.call
    need = wait.need
    gone = job.gone(call.group)
    if not call.on_stream or wait.broken or not job.left_cleanly(rank, call.group):
        return False
    if call.kind in POINT_TO_POINT:
        if rank not in need.ranks:
            return True
    elif need.ranks:
        return rank not in need.ranks
    if need.silent:
        return True
    if any(0 < other.call.timeout <= other.waited for other in need.waits):
        return False
    if call.kind in POINT_TO_POINT and need.present:
        return True
    # The last thing that it needed may have come from another rank, and only just.
    peers = () if call.kind in POINT_TO_POINT else job.calls[call.group][call.seq].values()
    latest = max([*gone.values(), *(other.finished_at for other in peers)])
    return any(
        other.blocked_at < latest + STREAM_SETTLE_DELAY
        or max(other.waited, other.blocked_at - job.ranks[other.rank].changed_at) < STREAM_SETTLE_DELAY
        for other in need.waits
    )

"""What the rules must know about watched groups, whose calls torch makes and a rank only samples.

A sampled ledger is old: the rank may have made calls since. So what it lacks proves nothing, unless it was
sampled late enough.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from msgspec.structs import replace

from hangless.record._snapshot import (
    POINT_TO_POINT,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    State,
)

# A rank that ends when a call has waited this close to its timeout was ended by that timeout. A rank renews
# the time that it has waited far more often.
_TIMEOUT_SLACK = 0.5
# A sample counts for this long, or for this share of a wait. The monitor asks for one more often than that.
_MIN_SAMPLE_LIFETIME = 2.5
_SAMPLE_LIFETIME_SHARE = 0.25


def is_sampled_since(rank: RankSnapshot, time: float) -> bool:
    """Whether the rank's ledger has all the calls that it had made by then."""
    return not rank.sampled_at or rank.sampled_at >= time


def is_sampled_during(rank: RankSnapshot, call: Operation) -> bool:
    """Whether the rank's ledger was complete late in the wait of this call."""
    age = min(call.waited, max(_MIN_SAMPLE_LIFETIME, call.waited * _SAMPLE_LIFETIME_SHARE))
    return is_sampled_since(rank, call.blocked_at - age)


def may_have_come(rank: RankSnapshot, group: Membership, call: Operation) -> bool:
    """Whether the rank may have done its part in this call of another rank, although no record says so."""
    if not group.watched:
        return False
    if not rank.has_ledger:  # It may run unwatched. But all that get to the default group are launched alike.
        return not (call.kind is Kind.CREATE and group.description == "default_pg")
    is_recorded_at_once = call.kind is Kind.CREATE or (call.kind in POINT_TO_POINT and not call.on_stream)
    return not (is_recorded_at_once or is_sampled_during(rank, call))


def with_watched_calls_explained(ranks: tuple[RankSnapshot, ...]) -> tuple[RankSnapshot, ...]:
    """The ranks, with what their watched calls show only when they are taken together."""
    if not any(rank.sampled_at for rank in ranks):
        return ranks
    watched = {view.key for rank in ranks for view in rank.groups if view.watched}
    failed = {view.key for rank in ranks for view in rank.groups if view.verdict}
    ranks = _before_torchs_timeout(ranks, watched - failed)
    ranks = _with_held_up_calls_marked(_with_slow_gpus_marked(ranks, watched), watched)
    return _with_sent_messages_matched(ranks, watched)


def _before_torchs_timeout(ranks: tuple[RankSnapshot, ...], keys: set[str]) -> tuple[RankSnapshot, ...]:
    """Undoes the end of a rank that torch's timeout has ended, and all later ends. They are all victims."""
    timed_out_at = min(
        (
            call.blocked_at
            for rank in ranks
            if rank.death and rank.death.signal not in ("SIGKILL", "SIGTERM", "SIGINT")
            for call in rank.operations
            if call.group in keys and _is_about_to_time_out(call)
        ),
        default=None,
    )
    if timed_out_at is None:
        return ranks
    return tuple(_rank_before(rank, timed_out_at, keys) for rank in ranks)


def _is_about_to_time_out(call: Operation) -> bool:
    slack = min(_TIMEOUT_SLACK, call.timeout / 4)
    return call.state is State.PENDING and call.timeout > 0 and call.waited >= call.timeout - slack


def _rank_before(rank: RankSnapshot, time: float, keys: set[str]) -> RankSnapshot:
    calls = (
        replace(call, waited=max(call.waited, call.timeout))
        if call.group in keys and _is_about_to_time_out(call)
        else call
        for call in rank.operations
    )
    death = rank.death if rank.death and rank.death.at < time else None
    return replace(rank, operations=tuple(calls), death=death)


def _with_sent_messages_matched(ranks: tuple[RankSnapshot, ...], keys: set[str]) -> tuple[RankSnapshot, ...]:
    """Marks each receive whose send has ended, so that the sender is not taken for absent.

    On Gloo its message is on its way. On NCCL it is in a buffer, and the receiver's GPU has yet to get there.
    """
    sent: Counter[tuple[str, int | None, int | None]] = Counter()
    for rank in ranks:
        for call in rank.operations:
            if call.kind is Kind.SEND and call.state is State.DONE and call.group in keys:
                pair = call.group, rank.rank, call.peer
                sent[pair] = max(call.signature if call.on_stream else call.offered, sent[pair])

    def matched(receiver: int, call: Operation) -> Operation:
        if not (call.kind is Kind.RECV and call.state is State.PENDING and call.awaited):
            return call
        ended = sent[call.group, call.peer, receiver]
        if call.on_stream:
            return replace(call, queued=True) if 0 < call.signature <= ended else call
        return replace(call, matched=call.peer) if ended > call.offered else call

    if not sent:
        return ranks
    return tuple(replace(r, operations=tuple(matched(r.rank, call) for call in r.operations)) for r in ranks)


def _with_slow_gpus_marked(ranks: tuple[RankSnapshot, ...], keys: set[str]) -> tuple[RankSnapshot, ...]:
    """Marks a CUDA collective as queued on the one rank that has yet to finish it.

    The recorder seldom says whether a stream has reached a call. But no other rank can be holding that up.
    """
    heads = {
        (view.key, view.completed + 1): len(view.members)
        for rank in ranks
        for view in rank.groups
        if view.key in keys and view.completed < view.issued and len(view.members) > 1
    }
    if not heads:
        return ranks
    progress: dict[str, Counter[int]] = {key: Counter() for key, _ in heads}
    for rank in ranks:
        for view in rank.groups:
            if view.key in progress:
                progress[view.key][view.completed] += 1
    behind = {
        (key, seq)
        for (key, seq), size in heads.items()
        if sum(count for completed, count in progress[key].items() if completed >= seq) == size - 1
    }

    def marked(call: Operation) -> Operation:
        is_behind = call.on_stream and call.kind not in POINT_TO_POINT and (call.group, call.seq) in behind
        return replace(call, queued=True) if is_behind and call.state is State.PENDING else call

    if not behind:
        return ranks
    return tuple(replace(rank, operations=tuple(map(marked, rank.operations))) for rank in ranks)


def _with_held_up_calls_marked(ranks: tuple[RankSnapshot, ...], keys: set[str]) -> tuple[RankSnapshot, ...]:
    """Marks a CUDA collective that every host has made as queued, on a rank whose earlier one is stuck.

    One is stuck if a host has not made it, or if it is marked. Marks lead only towards such a host, so that
    they form no cycle: asynchronous calls may run in any order.
    """
    heads: dict[int, dict[str, Operation]] = defaultdict(dict)  # Each rank's oldest call in each group.
    for rank in ranks:
        for call in rank.operations:
            is_collective = call.on_stream and call.kind not in POINT_TO_POINT
            if is_collective and call.state is State.PENDING and call.group in keys:
                heads[rank.rank].setdefault(call.group, call)
    if all(len(own) < 2 for own in heads.values()):
        return ranks
    issued_by_all: dict[str, int] = {}
    for view in (view for rank in ranks for view in rank.groups):
        issued_by_all[view.key] = min(view.issued, issued_by_all.get(view.key, view.issued))
    stuck = {key for own in heads.values() for key, call in own.items() if call.seq > issued_by_all[key]}
    held_up: set[tuple[int, str]] = set()
    while found := {
        (number, key)
        for number, own in heads.items()
        for key, call in own.items()
        if key not in stuck
        and any(e.group in stuck and not e.queued and e.issued_at < call.issued_at for e in own.values())
    }:
        held_up |= found
        stuck.update(key for _, key in found)

    def marked(number: int, call: Operation) -> Operation:
        is_held_up = (number, call.group) in held_up and call is heads[number][call.group]
        return replace(call, queued=True) if is_held_up else call

    return tuple(replace(r, operations=tuple(marked(r.rank, call) for call in r.operations)) for r in ranks)

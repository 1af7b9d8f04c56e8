"""Ranks whose host is silent: which of them count as lost, and how to speak of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._needs import Wait
from hangless.record._snapshot import Death, JobSnapshot, Kind, RankSnapshot, Silence, State

MAX_HEARTBEAT_GAP = 1.25
"""Hosts send a heartbeat at least once a second, so a silence shorter than this may mean nothing."""
_MAX_HOSTS_SHOWN = 6
_REFUSAL_TIMEOUT = 2.0
"""How long a call with no connection that could break must stay blocked after a host began to refuse."""


def silent_rank(rank: int) -> RankSnapshot:
    """The snapshot of a rank of which nothing has ever been heard."""
    return RankSnapshot(rank, has_ledger=False, silence=Silence(0.0, ever_heard=False))


def with_silent_ranks(job: JobSnapshot) -> JobSnapshot:
    """Completes a snapshot taken on one host of several, with a silent rank for each that is missing.

    Otherwise the ranks of other hosts would be blamed for never having started.
    """
    if not job.spans_hosts:
        return job
    known = {rank.rank: rank for rank in job.ranks}
    ranks = (known.get(rank) or silent_rank(rank) for rank in range(job.world_size))
    return JobSnapshot(job.world_size, job.now, tuple(ranks))


def calls_confirm_death(
    ranks: Iterable[RankSnapshot], suspects: Collection[RankSnapshot], refused_since: float | None
) -> bool:
    """Whether the suspects have died. They are the ranks of a host whose monitor's port is gone.

    A firewall can close that port too, while the data still flows. So a rank must have failed there, or a
    call in one of their groups must have broken. A creation or a CUDA call may never break, and counts if
    it stays blocked while the host refuses connections.
    """
    if any((rank.left.failure or rank.left.status_follows) if rank.left else rank.death for rank in suspects):
        return True
    numbers = {rank.rank for rank in suspects}
    keys_checked: set[str] = set()
    for rank in ranks:
        for call in rank.operations:
            is_broken = bool(call.error) and not call.mismatch
            is_stuck = (
                refused_since is not None
                and call.state is State.PENDING
                and (call.on_stream or call.kind is Kind.CREATE)
                and call.waited >= _REFUSAL_TIMEOUT
                and call.blocked_at >= refused_since + _REFUSAL_TIMEOUT
            )
            if (is_broken or is_stuck) and call.group not in keys_checked:
                keys_checked.add(call.group)
                if any(
                    view.key == call.group and not numbers.isdisjoint(view.members) for view in rank.groups
                ):
                    return True
    return False


def as_dead(rank: RankSnapshot, at: float) -> RankSnapshot:
    """A silent rank whose host has no process left. Its snapshot is old, so it stands for no ledger."""
    if rank.death:
        return rank
    if rank.left:  # Its last snapshot is final. Only a verdict that awaits its exit status needs the death.
        return replace(rank, death=Death(at)) if rank.left.status_follows else rank
    return replace(rank, death=Death(at), has_ledger=False)


def needed_by(waits: Iterable[Wait]) -> set[int]:
    """The silent ranks that these calls may need."""
    # The calls of a group share one tuple, which may be as long as the job is wide.
    distinct = {id(wait.need.silent): wait.need.silent for wait in waits}
    return {rank for silent in distinct.values() for rank in silent}


def longest_silence(job: JobIndex, ranks: Iterable[int]) -> Silence | None:
    """The longest silence of those ranks that were once heard. That of the others proves nothing."""
    heard = (job.silences[rank] for rank in ranks if job.silences[rank].ever_heard)
    return max(heard, key=lambda silence: silence.seconds, default=None)


def is_past_limit(silence: Silence) -> bool:
    """Whether the silence has lasted `unreachable_after`, so that the host counts as lost."""
    return silence.limit is not None and silence.seconds >= silence.limit


def may_be_late_heartbeat(silence: Silence) -> bool:
    """Whether the silence is still too short to mean anything."""
    return silence.seconds < MAX_HEARTBEAT_GAP and not is_past_limit(silence)


def min_similar_duration(seconds: float) -> float:
    """The shortest time that counts as equal to this one, since hosts are heard only now and then."""
    return max(seconds - MAX_HEARTBEAT_GAP, seconds / 2)


def ranks_lost_with(job: JobIndex, silence: Silence) -> tuple[int, ...]:
    """All ranks that have been silent about as long as this.

    Those that no call needs are included, so that the verdicts of all groups name the same ranks.
    """
    least = min_similar_duration(min(silence.seconds, silence.limit or silence.seconds))
    return tuple(rank for rank, own in job.silences.items() if own.ever_heard and own.seconds >= least)


def on_hosts(job: JobIndex, ranks: Collection[int]) -> str:
    """As in "ranks 8-15 on node7"."""
    hosts = {job.ranks[rank].host for rank in ranks}
    if "" in hosts:
        return text.ranks(ranks)
    where = text.plural(len(hosts), "host") if len(hosts) > 1 else text.clean(hosts.pop(), 64)
    return f"{text.ranks(ranks)} on {where}"


def host_table(job: JobIndex, ranks: Iterable[int]) -> list[str]:
    """A table of these silent ranks by host, with the time of the last contact."""
    hosts = list(text.fold((rank, job.ranks[rank].host) for rank in sorted(ranks)).items())
    lines = text.table(
        (rank, (f"on {text.clean(host, 64) or 'another host'}", last_contact(job.silences[own[0]])))
        for host, own in hosts[:_MAX_HOSTS_SHOWN]
        for rank in own
    )
    if rest := hosts[_MAX_HOSTS_SHOWN:]:
        others = text.ranks(rank for _, own in rest for rank in own)
        lines.append(f"... and {others} on {text.plural(len(rest), 'more host')}")
    return lines


def last_contact(silence: Silence) -> str:
    return f"last contact {text.seconds(silence.seconds)} ago" if silence.ever_heard else "no contact"


def cannot_be_seen(job: JobIndex, ranks: Collection[int]) -> list[str]:
    """A paragraph that lists these silent ranks as suspects, if there are any."""
    if not ranks:
        return []
    return ["These ranks cannot be seen from here, so the fault may lie with them:", *host_table(job, ranks)]

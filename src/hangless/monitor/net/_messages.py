"""What monitors say to each other.

One calls and the other answers. Any message may be lost or come twice: each tells a state, and is
sent again for as long as that state matters.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, msgpack

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import Message
from hangless.monitor.net._clocks import Offset, Time
from hangless.monitor.net._packing import Packed
from hangless.monitor.net._rank_ranges import Runs, fit, from_runs
from hangless.record._verdict import Verdict

MAX_MESSAGE_BYTES = 32 * 2**20


# Past calls, over all ranks, that are read to word a verdict and kept in its report.
MAX_HISTORY = 8192

Digests = dict[str, dict[int, int]]
"""By group, then place in its order."""


class GroupFailure(Struct, frozen=True, array_like=True):
    verdict: Verdict
    completed: dict[str, int]
    """The groups that fail, each with the last collective that any member has finished."""
    waiting: tuple[int, ...]
    blameless: bool


class RankJoinRequest(Struct, frozen=True, array_like=True):
    rank: int
    ports: tuple[int, int]
    exclude: Runs


class HostJoinRequest(Message, frozen=True, tag="Petition"):
    """All ranks of one host that want to be in a group after its shrink. It replaces the one before."""

    group: str
    members: Runs
    timeout: float
    applications: tuple[RankJoinRequest, ...]


class Decision(Message, frozen=True, tag="Decision"):
    group: str
    members: Runs
    ports: bytes = b""
    """Two for each member."""
    job: str = ""
    """Empty if an arbiter that has since been lost decided, so that only the members are known."""
    secret: str = ""
    reasons: tuple[tuple[int, str], ...] = ()
    """Why ranks are not members."""


class Urgency(IntEnum):
    NONE = 0
    SOME = 1
    """A call has waited for a while, or a group has been made."""
    HIGH = 2


class ClusterState(Struct, frozen=True, array_like=True):
    """What a new hub must know. Hosts are given by their ranks."""

    heard: Runs = ()
    ended: Runs = ()
    lost: Runs = ()


class Heartbeat(Message, frozen=True, tag="Beat"):
    host: Host
    sent_at: Time
    offset: Offset | None
    """From the clock of the host that is called to the caller's. None until that host has answered."""
    lore: ClusterState
    is_hub: bool = False
    """If not, it is an arbiter that needs snapshots."""
    may_be_late: bool = False


class HeartbeatReply(Message, frozen=True, tag="Echo"):
    host: Host
    sent_at: Time
    """That of the beat."""
    answered_at: Time
    news: Urgency = Urgency.NONE
    is_over: bool = False
    hub: Host | None = None
    """The earliest host that it hears, which the caller may not know of."""
    lore: ClusterState | None = None
    """Only in a first echo."""
    kept: Runs = ()
    """Ranks whose last snapshots it has inherited."""
    digests: Digests | None = None
    """For the hub: those of groups that span hosts and have moved since the last echo."""


class News(Message, frozen=True, tag="News"):
    urgency: Urgency
    disputed: frozenset[str] = frozenset()
    """Groups in which this host's ranks have made different CUDA calls."""


class SnapshotRequest(Message, frozen=True, tag="Ask"):
    round: int
    offset: Offset
    history: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] = 0
    names: frozenset[str] = frozenset()
    """Groups of which ranks that only passed through are to tell as well.

    With the key of a group's CUDA part, its members tell all the digests that they keep.
    """


class SnapshotReply(Message, frozen=True, tag="Sample"):
    """A host's snapshots, on the caller's clock. Once its ranks are over, it sends the last unasked."""

    round: int | None
    answered_at: Time
    packed: Packed
    is_over: bool = False
    inspected: tuple[int, ...] = ()
    """Ranks whose stacks are as good as they will get."""


class Commands(Message, frozen=True, tag="Orders"):
    dead: Runs = ()
    rulings: tuple[GroupFailure, ...] = ()
    inspect: tuple[int, ...] = ()
    logs: tuple[tuple[int, str], ...] = ()
    forget: frozenset[str] = frozenset()
    """Groups that all members have left."""
    timeout_is_near: bool = False
    timeout_at: Time | None = None
    """In a wide job, when the next call will run out of time, on the hub's clock."""


class FinalSnapshots(Message, frozen=True, tag="Legacy"):
    """The last snapshots of a host that has finished, for the host that would be the next hub."""

    host: Host
    packed: Packed


class JobEnded(Message, frozen=True, tag="Farewell"):
    """The job is over on all hosts that the hub can reach."""

    failed: bool = False
    post_mortem: str = ""


class Undecided(Message, frozen=True, tag="Undecided"):
    group: str


class HostStatusRequest(Message, frozen=True, tag="Peek"):
    """For `hangless status`, from any host. The first ones measure the clocks and wait for stacks."""

    visit: str
    sent_at: Time
    stacks: bool = False
    read: bool = False


class HostStatusReply(Message, frozen=True, tag="Peeked"):
    visit: str
    sent_at: Time
    heard_at: Time
    answered_at: Time
    is_ready: bool
    packed: Packed | None = None
    """On the clock of the host that answers."""


Call = (
    Heartbeat | SnapshotRequest | Commands | FinalSnapshots | JobEnded | HostJoinRequest | HostStatusRequest
)
Answer = HeartbeatReply | News | SnapshotReply | Undecided | Decision | HostStatusReply

encode = msgpack.Encoder().encode
_decode_call = msgpack.Decoder(Call).decode
_decode_answer = msgpack.Decoder(Answer).decode
_MALFORMED = (DecodeError, UnicodeDecodeError, RecursionError)


def decode_call(data: bytes, world_size: int) -> Call | None:
    try:
        call: Call = _decode_call(data)
    except _MALFORMED:
        return None
    return call if _is_sound(call, world_size) else None


def decode_answer(data: bytes, world_size: int) -> Answer | None:
    try:
        answer: Answer = _decode_answer(data)
    except _MALFORMED:
        return None
    return answer if _is_sound(answer, world_size) else None


def _is_sound(message: Call | Answer, world_size: int) -> bool:
    """Snapshots are checked as they are unpacked."""

    def are_ranks(ranks: Iterable[int]) -> bool:
        return all(0 <= rank < world_size for rank in ranks)

    def is_host(host: Host | None) -> bool:
        return host is None or (bool(host.ranks) and are_ranks(host.ranks) and 0 <= host.port < 2**16)

    def is_lore(lore: ClusterState | None) -> bool:
        return lore is None or all(fit(runs, world_size) for runs in (lore.heard, lore.ended, lore.lost))

    match message:
        case Heartbeat(host, _, offset, lore):
            return is_host(host) and is_lore(lore) and (offset is None or offset.least <= offset.most)
        case HeartbeatReply(host, hub=hub, lore=known, kept=kept):
            return is_host(host) and is_host(hub) and is_lore(known) and fit(kept, world_size)
        case SnapshotRequest(offset=given):
            return given.least <= given.most
        case FinalSnapshots(host):
            return is_host(host)
        case Commands(dead, rulings):
            named = (rank for ruling in rulings for rank in (*ruling.verdict.culprits, *ruling.waiting))
            return fit(dead, world_size) and are_ranks(named)
        case HostJoinRequest(_, members, timeout, applications):
            return (
                bool(members)
                and 0 < timeout < math.inf
                and all(fit(runs, world_size) for runs in (members, *(a.exclude for a in applications)))
                and are_ranks(a.rank for a in applications)
                and all(0 <= port < 2**16 for a in applications for port in a.ports)
            )
        case Decision(_, members, ports):
            return fit(members, world_size) and len(ports) in (0, 4 * len(from_runs(members)))
    return True

"""The messages between monitors, and the checks on those that arrive.

The monitor that opened a connection is the caller. It sends a `Call`, and the other sends an `Answer`.
Any message may be lost or arrive twice. So each describes a state, and is sent again for as long as that
state matters.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, field, msgpack

from hangless.monitor._hosts import Host
from hangless.monitor._protocol import Message
from hangless.monitor.net import _idle_messages as idle
from hangless.monitor.net._clocks import Offset, Time
from hangless.monitor.net._packing import Packed
from hangless.monitor.net._rank_ranges import RankRanges, from_ranges, ranges_fit
from hangless.record._events import Event
from hangless.record._verdict import Verdict

# A larger message is not sent, and a peer that sends one is disconnected.
MAX_MESSAGE_BYTES = 32 * 2**20

# The number of past calls, over all ranks, that are read to word a verdict and kept in its report.
MAX_HISTORY = 8192

Digests = dict[str, dict[int, int]]
"""Hashes of a rank's CUDA calls so far, by the group's key and then by the last call's sequence number."""


class GroupFailure(Struct, frozen=True, array_like=True):
    """A verdict, with the groups that must fail with it."""

    verdict: Verdict
    completed: dict[str, int]
    """The keys of the groups, each with the last collective that any member has finished."""
    waiting: tuple[int, ...]
    """The ranks that wait in those groups."""
    blameless: bool
    """The verdict blames nobody, so the monitor does not print it."""
    watched: bool = False
    """It concerns a watched group, whose ranks raise nothing and may go on waiting."""
    ends_job: bool = False
    """Besides, it proves that the launched job cannot go on."""


class Stop(Struct, frozen=True, array_like=True):
    """A SIGTERM that the coordinator has judged."""

    ranks: RankRanges
    """Those that have had it."""
    seconds_ago: Time
    verdict: Verdict | None = None
    """The verdict on the job, if it has one. No ledger has it, so the next coordinator takes it from here."""


class RankJoinRequest(Struct, frozen=True, array_like=True):
    """One rank's part of a `HostJoinRequest`."""

    rank: int
    ports: tuple[int, int]
    """The ports that it offers for a store and for a new job's monitor."""
    exclude: RankRanges


class HostJoinRequest(Message, frozen=True, tag="Petition"):
    """Tells the arbiter all ranks of one host that want to be in a group after its shrink.

    It replaces that host's earlier request, so one with no ranks is a withdrawal.
    """

    group: str
    members: RankRanges
    """The group's members before the shrink."""
    timeout: float
    ranks: tuple[RankJoinRequest, ...] = field(name="applications")


class Decision(Message, frozen=True, tag="Decision"):
    """The arbiter's answer to a `HostJoinRequest`: who is in the group after the shrink."""

    group: str
    members: RankRanges
    ports: bytes = b""
    """The two ports that each member offered, as 16-bit numbers."""
    job: str = ""
    """A name for a new job. Empty if an earlier arbiter decided, and only the members are still known."""
    secret: str = ""
    reasons: tuple[tuple[int, str], ...] = ()
    """For the ranks of the request that were left out, why."""


class Undecided(Message, frozen=True, tag="Undecided"):
    """The arbiter's answer to a `HostJoinRequest` while it waits for other ranks. It shows that it lives."""

    group: str


class Urgency(IntEnum):
    """How soon a caller should fetch new snapshots."""

    NONE = 0
    SOME = 1
    """A call has waited for a while, or a group has been made."""
    HIGH = 2
    """Something has happened that may need a verdict."""


class ClusterState(Struct, frozen=True, array_like=True):
    """What a monitor must know in order to become the coordinator. Hosts are given by their ranks."""

    heard: RankRanges = ()
    """The hosts that have ever answered."""
    ended: RankRanges = ()
    """The hosts that have finished."""
    lost: RankRanges = ()
    """The hosts that have been silent for `unreachable_after`."""


class Heartbeat(Message, frozen=True, tag="Beat"):
    """A caller's regular message. The reply shows that the host lives, and measures the clocks' offset."""

    host: Host
    """The caller."""
    sent_at: Time
    offset: Offset | None
    """From the clock of the host that is called to the caller's. None until that host has answered."""
    state: ClusterState = field(name="lore")
    is_coordinator: bool = field(default=False, name="is_hub")
    """False from an arbiter that needs snapshots, and from a host that only introduces itself."""
    may_be_late: bool = False
    """The coordinator's value for the `Ack` that each monitor sends to its ranks."""


class HeartbeatReply(Message, frozen=True, tag="Echo"):
    """The answer to a `Heartbeat`."""

    host: Host
    """The host that answers."""
    sent_at: Time
    """Copied from the heartbeat."""
    answered_at: Time
    news: Urgency = Urgency.NONE
    """Repeats the last `News`, which may have been lost, until the caller has asked for snapshots."""
    is_over: bool = False
    """All ranks of this host have left or died."""
    coordinator: Host | None = field(default=None, name="hub")
    """The coordinator that this host follows, which the caller may not know of."""
    state: ClusterState | None = field(default=None, name="lore")
    """Only in the reply to a first heartbeat."""
    stored_ranks: RankRanges = field(default=(), name="kept")
    """The ranks whose final snapshots this host has."""
    digests: Digests | None = None
    """For the coordinator: the digests that have changed since the last reply, of groups that span hosts."""


class News(Message, frozen=True, tag="News"):
    """Tells a caller, unasked, that something has changed here and that it should fetch snapshots."""

    urgency: Urgency
    disputed: frozenset[str] = frozenset()
    """The groups in which this host's ranks have made different CUDA calls."""


class SnapshotRequest(Message, frozen=True, tag="Ask"):
    """Asks a host for the snapshots of its ranks."""

    round: int
    offset: Offset
    """What the host must add to its times to put them on the caller's clock."""
    history: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] = 0
    """How many past calls to include for each rank."""
    detailed_groups: frozenset[str] = field(default=frozenset(), name="names")
    """The groups for which the reply should include what is usually left out.

    For a group's name, that is the records of ranks that created the group without being members. For
    the key of a group's CUDA part, it is all the digests that the members keep.
    """


class SnapshotReply(Message, frozen=True, tag="Sample"):
    """A host's snapshots, on the caller's clock. When a rank leaves or ends, a host sends one unasked."""

    round: int | None
    """None if it was not asked for."""
    answered_at: Time
    packed: Packed
    is_over: bool = False
    inspected: tuple[int, ...] = ()
    """The ranks whose stacks have been collected, or cannot be."""
    receipt: int = 0
    """If not 0, a rank is leaving, and waits until the coordinator sends a `Receipt` with this number."""


class Receipt(Message, frozen=True, tag="Receipt"):
    """Confirms that the snapshots which asked for this number have arrived."""

    number: int


class Commands(Message, frozen=True, tag="Orders"):
    """What the coordinator wants one host to do after a diagnosis."""

    dead: RankRanges = ()
    """Tell your ranks that these have died."""
    failures: tuple[GroupFailure, ...] = field(default=(), name="rulings")
    """Deliver these verdicts."""
    inspect: tuple[int, ...] = ()
    """Collect the stacks of these ranks."""
    logs: tuple[tuple[int, str], ...] = ()
    """Have each of these ranks log its warning."""
    forget: frozenset[str] = frozenset()
    """Drop the records of these groups, which all members have left."""
    timeout_is_near: bool = False
    """Begin to read native frames, which is slow."""
    timeout_at: Time | None = None
    """In a wide job, when the next call will time out, on the coordinator's clock."""
    trace: tuple[int, ...] = ()
    """The ranks whose traces a verdict is waiting for."""
    sample: tuple[int, ...] = ()
    """Ask these ranks' watchdogs for their stacks. No verdict is waiting for them."""
    events: tuple[Event, ...] = ()
    """Publish these, since the coordinator's own host has no rank left."""
    stop: Stop | None = None
    """Let those of these ranks end that are yours, and expect the end of the others."""

    @property
    def may_end_ranks(self) -> bool:
        """Whether they fail a group of the host's ranks, or let ranks go that have had SIGTERM."""
        return self.stop is not None or any(failure.completed for failure in self.failures)


class Delivered(Message, frozen=True, tag="Delivered"):
    """The answer to `Commands` that may end ranks: the host has passed them on to its ranks."""


class FinalSnapshots(Message, frozen=True, tag="Legacy"):
    """The last snapshots of a host that has finished, sent to the host that would coordinate next."""

    host: Host
    packed: Packed
    is_over: bool = True
    """If not, the host is the coordinator's own, and only some of its ranks have left."""
    receipt: int = 0
    """If not 0, a rank is leaving, and waits for a `Receipt` with this number."""


class JobEnded(Message, frozen=True, tag="Farewell"):
    """The job is over on all hosts that the coordinator can reach, so their monitors may exit."""

    failed: bool = False
    post_mortem: Verdict | None = None
    """A verdict that no diagnosis has given to a rank, which each monitor is to print."""
    ended: RankRanges = ()
    """The hosts that have finished, for a host that was out of reach and whose ranks still run."""


class HostStatusRequest(Message, frozen=True, tag="Peek"):
    """Asks a host about its ranks for `hangless status`. Any monitor may send it.

    The first few only measure the clocks' offset and wait for stacks. The last has `read` set.
    """

    query_id: str = field(name="visit")
    sent_at: Time
    stacks: bool = False
    read: bool = False


class HostStatusReply(Message, frozen=True, tag="Peeked"):
    """The answer to a `HostStatusRequest`."""

    query_id: str = field(name="visit")
    sent_at: Time
    """Copied from the request."""
    heard_at: Time
    answered_at: Time
    is_ready: bool
    """The host has any stacks that were asked for."""
    packed: Packed | None = None
    """The snapshots, if `read` was set. They are on the clock of the host that answers."""


Call = (
    Heartbeat
    | SnapshotRequest
    | Commands
    | FinalSnapshots
    | JobEnded
    | HostJoinRequest
    | HostStatusRequest
    | Receipt
    | idle.Call
)
Answer = (
    HeartbeatReply
    | News
    | SnapshotReply
    | Delivered
    | Undecided
    | Decision
    | HostStatusReply
    | Receipt
    | idle.Answer
)

encode = msgpack.Encoder().encode
_decode_call = msgpack.Decoder(Call).decode
_decode_answer = msgpack.Decoder(Answer).decode
_DECODING_ERRORS = (DecodeError, UnicodeDecodeError, RecursionError)


def decode_call(data: bytes, world_size: int) -> Call | None:
    """Returns None if the message is malformed, or has values that are impossible in this job."""
    try:
        call: Call = _decode_call(data)
    except _DECODING_ERRORS:
        return None
    return call if _is_valid(call, world_size) else None


def decode_answer(data: bytes, world_size: int) -> Answer | None:
    """Returns None if the message is malformed, or has values that are impossible in this job."""
    try:
        answer: Answer = _decode_answer(data)
    except _DECODING_ERRORS:
        return None
    return answer if _is_valid(answer, world_size) else None


def _is_valid(message: Call | Answer, world_size: int) -> bool:
    """Checks what the types cannot say. Snapshots are checked later, as they are unpacked."""

    def are_ranks(ranks: Iterable[int]) -> bool:
        return all(0 <= rank < world_size for rank in ranks)

    def are_ranges(*lists: RankRanges) -> bool:
        return all(ranges_fit(ranges, world_size) for ranges in lists)

    def is_host(host: Host | None) -> bool:
        return host is None or (bool(host.ranks) and are_ranks(host.ranks) and 0 <= host.port < 2**16)

    def is_state(state: ClusterState | None) -> bool:
        return state is None or are_ranges(state.heard, state.ended, state.lost)

    match message:
        case Heartbeat(host=host, offset=offset, state=state):
            return is_host(host) and is_state(state) and (offset is None or offset.least <= offset.most)
        case HeartbeatReply():
            return (
                is_host(message.host)
                and is_host(message.coordinator)
                and is_state(message.state)
                and ranges_fit(message.stored_ranks, world_size)
            )
        case SnapshotRequest():
            return message.offset.least <= message.offset.most
        case FinalSnapshots(host=host):
            return is_host(host)
        case JobEnded(ended=ended):
            return are_ranges(ended)
        case Commands(dead=dead, failures=failures, stop=stop):
            named = (rank for failure in failures for rank in (*failure.verdict.culprits, *failure.waiting))
            blamed = stop.verdict.culprits if stop and stop.verdict else ()
            return are_ranges(dead, stop.ranks if stop else ()) and are_ranks((*named, *blamed))
        case HostJoinRequest(members=members, timeout=timeout, ranks=requests):
            return (
                bool(members)
                and 0 < timeout < math.inf
                and are_ranges(members, *(request.exclude for request in requests))
                and are_ranks(request.rank for request in requests)
                and all(0 <= port < 2**16 for request in requests for port in request.ports)
            )
        case idle.Idleness():
            return are_ranges(message.remaining, message.ended)
        case idle.IdleVerdict(verdict):
            return are_ranks(verdict.culprits)
        case Decision(members=members, ports=ports):
            return ranges_fit(members, world_size) and len(ports) in (0, 4 * len(from_ranges(members)))
    return True

"""The messages between monitors about an idle job. `_messages.py` encodes and checks them."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from hangless.monitor._protocol import Message
from hangless.monitor.net._packing import Packed
from hangless.monitor.net._rank_ranges import RankRanges
from hangless.record._verdict import Verdict

_Seconds = Annotated[float, Meta(ge=0)]


class Idleness(Message, frozen=True, tag="Idleness"):
    """What a host says of its ranks after each heartbeat, if they are still or have all left the job."""

    still_for: _Seconds
    """For how long none has made a call, moved or ended."""
    remaining: RankRanges
    """The ranks whose processes run, whether or not they have left the job."""
    ended: RankRanges
    warn_after: _Seconds
    idle_timeout: _Seconds
    has_finished: bool
    """All have left the job without a failure, and none has joined another."""


class IdleSnapshotRequest(Message, frozen=True, tag="IdleSnapshotRequest"):
    """Asks a host to look at its ranks once more, with stacks. It answers only if they are still."""


class IdleSnapshotReply(Message, frozen=True, tag="IdleSnapshotReply"):
    """The snapshots of a host's still ranks, on that host's clock."""

    packed: Packed


class IdleWarning(Message, frozen=True, tag="IdleWarning"):
    """Has the host of this rank log the text."""

    rank: int
    text: str


class IdleVerdict(Message, frozen=True, tag="IdleVerdict"):
    """Tells a host that the job has failed by its `idle_timeout`."""

    verdict: Verdict


Call = IdleSnapshotRequest | IdleWarning | IdleVerdict
Answer = Idleness | IdleSnapshotReply

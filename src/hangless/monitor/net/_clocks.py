"""Estimates the offset between two hosts' clocks, and moves a snapshot from one clock to the other."""

from __future__ import annotations

from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from hangless.record._snapshot import (
    Abort,
    Death,
    Departure,
    Grace,
    Membership,
    Operation,
    RankSnapshot,
    Signal,
)

# No monotonic clock shows more seconds than this. A message with a larger time is dropped.
MAX_TIME = 1e12
Time = Annotated[float, Meta(ge=-MAX_TIME, le=MAX_TIME)]

# Seconds by which two clocks may drift apart in a second. NTP may slew each by half of this.
_MAX_DRIFT = 1e-3
# A time of zero means "never", so no other time may be moved to zero.
_MIN_TIME = 1e-9
_Event = TypeVar("_Event", Abort, Death, Departure, Signal)


class Offset(Struct, frozen=True, array_like=True):
    """The bounds on what must be added to a time on one host's clock to give the time on another's."""

    least: Time
    most: Time

    @classmethod
    def of_round_trip(cls, sent_at: float, answered_at: float, received_at: float) -> Offset:
        """The offset from the clock of the host that answered to the clock of the host that asked."""
        return cls(sent_at - answered_at, received_at - answered_at)

    def narrowed(self, newer: Offset, seconds_later: float) -> Offset | None:
        """Combines two measurements, which keeps the quickest trip in each direction.

        Returns None if they contradict each other, which means that a clock has jumped.
        """
        drift = _MAX_DRIFT * seconds_later
        least = max(self.least - drift, newer.least)
        most = min(self.most + drift, newer.most)
        return Offset(least, most) if least <= most else None

    def reversed(self) -> Offset:
        return Offset(-self.most, -self.least)


def translate(rank: RankSnapshot, offset: Offset) -> RankSnapshot:
    """Moves every time in a rank's snapshot to another host's clock.

    Each becomes the latest that it may be, except `blocked_at`, which becomes the earliest. A proof rests
    on a call having been seen blocked after some other event, so an inexact offset cannot produce one.
    """
    by = offset.most
    return replace(
        rank,
        changed_at=_move_time(rank.changed_at, by),
        heartbeat_at=_move_time(rank.heartbeat_at, by),
        sampled_at=_move_time(rank.sampled_at, by),
        groups=tuple(_move_membership(group, by) for group in rank.groups),
        operations=tuple(_move_operation(call, offset) for call in rank.operations),
        graces=tuple(_move_grace(grace, by) for grace in rank.graces),
        signal=_move_event(rank.signal, by),
        left=_move_event(rank.left, by),
        death=_move_event(rank.death, by),
        links=tuple(replace(link, failed_at=_move_time(link.failed_at, by)) for link in rank.links),
        gpu_faults=tuple(replace(fault, at=_move_time(fault.at, by)) for fault in rank.gpu_faults),
        stacks=rank.stacks and replace(rank.stacks, taken_at=_move_time(rank.stacks.taken_at, by)),
    )


def _move_time(time: float, by: float) -> float:
    return max(time + by, _MIN_TIME) if time else time


def _move_event(event: _Event | None, by: float) -> _Event | None:
    return event and replace(event, at=_move_time(event.at, by))


def _move_grace(grace: Grace, by: float) -> Grace:
    ended_at = None if grace.ended_at is None else _move_time(grace.ended_at, by)
    return replace(grace, began_at=_move_time(grace.began_at, by), ended_at=ended_at)


def _move_membership(group: Membership, by: float) -> Membership:
    return replace(
        group,
        abort=_move_event(group.abort, by),
        failed_at=_move_time(group.failed_at, by),
        left=_move_event(group.left, by),
    )


def _move_operation(call: Operation, offset: Offset) -> Operation:
    return replace(
        call,
        issued_at=_move_time(call.issued_at, offset.most),
        finished_at=_move_time(call.finished_at, offset.most),
        error_at=_move_time(call.error_at, offset.most),
        blocked_at=_move_time(call.blocked_at, offset.least),
    )

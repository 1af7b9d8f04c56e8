"""Moves a snapshot from one host's clock to another's."""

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

LATEST = 1e12
Time = Annotated[float, Meta(ge=-LATEST, le=LATEST)]

_DRIFT = 1e-3  # NTP may slew each of two clocks by half of this.
_EARLIEST = 1e-9  # Zero means never.
_Event = TypeVar("_Event", Abort, Death, Departure, Signal)


class Offset(Struct, frozen=True, array_like=True):
    """What must be added to a time on one clock to give the time on another lies within these."""

    least: Time
    most: Time

    @classmethod
    def of_round_trip(cls, sent_at: float, answered_at: float, received_at: float) -> Offset:
        """From the clock of the host that answered to that of the host that asked."""
        return cls(sent_at - answered_at, received_at - answered_at)

    def narrowed(self, newer: Offset, seconds_later: float) -> Offset | None:
        """Keeps the quickest trip in each direction. None if both cannot hold: a clock has jumped."""
        drift = _DRIFT * seconds_later
        least, most = max(self.least - drift, newer.least), min(self.most + drift, newer.most)
        return Offset(least, most) if least <= most else None

    def reversed(self) -> Offset:
        return Offset(-self.most, -self.least)


def translate(rank: RankSnapshot, offset: Offset) -> RankSnapshot:
    """Every time becomes the latest that it may be, and `blocked_at` the earliest.

    Proofs rest on a call having been seen blocked after something else, so no error in an offset makes one.
    """
    by = offset.most
    return replace(
        rank,
        changed_at=_moved(rank.changed_at, by),
        heartbeat_at=_moved(rank.heartbeat_at, by),
        groups=tuple(_view(view, by) for view in rank.groups),
        operations=tuple(_operation(call, offset) for call in rank.operations),
        graces=tuple(_grace(grace, by) for grace in rank.graces),
        signal=_event(rank.signal, by),
        left=_event(rank.left, by),
        death=_event(rank.death, by),
        stacks=rank.stacks and replace(rank.stacks, taken_at=_moved(rank.stacks.taken_at, by)),
    )


def _moved(time: float, by: float) -> float:
    return time and max(time + by, _EARLIEST)


def _event(event: _Event | None, by: float) -> _Event | None:
    return event and replace(event, at=_moved(event.at, by))


def _grace(grace: Grace, by: float) -> Grace:
    ended_at = None if grace.ended_at is None else _moved(grace.ended_at, by)
    return replace(grace, began_at=_moved(grace.began_at, by), ended_at=ended_at)


def _view(view: Membership, by: float) -> Membership:
    return replace(
        view, abort=_event(view.abort, by), failed_at=_moved(view.failed_at, by), left=_event(view.left, by)
    )


def _operation(call: Operation, offset: Offset) -> Operation:
    return replace(
        call,
        issued_at=_moved(call.issued_at, offset.most),
        finished_at=_moved(call.finished_at, offset.most),
        error_at=_moved(call.error_at, offset.most),
        blocked_at=_moved(call.blocked_at, offset.least),
    )

"""The phases of a group, and the events that lead from one to the next.

An event that the table does not list for a phase changes nothing. So the first verdict stands, and
closing twice is harmless.
"""

from __future__ import annotations

from enum import Enum, auto


class Phase(Enum):
    """Where a group is in its life, on this rank."""

    FORMING = auto()
    """Waiting for the other members."""
    OPEN = auto()
    DRAINING = auto()
    """Being destroyed after a clean run: pending calls may still finish."""
    FAILED = auto()
    """It has a verdict, which every call raises."""
    CLOSED = auto()
    """It holds no memory, thread or descriptor."""


class Event(Enum):
    """What can happen to a group."""

    FORMED = auto()
    DRAIN = auto()
    FAIL = auto()
    CLOSE = auto()


TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.FORMING: {Event.FORMED: Phase.OPEN, Event.FAIL: Phase.FAILED, Event.CLOSE: Phase.CLOSED},
    Phase.OPEN: {Event.DRAIN: Phase.DRAINING, Event.FAIL: Phase.FAILED, Event.CLOSE: Phase.CLOSED},
    Phase.DRAINING: {Event.FAIL: Phase.FAILED, Event.CLOSE: Phase.CLOSED},
    Phase.FAILED: {Event.CLOSE: Phase.CLOSED},
    Phase.CLOSED: {},
}

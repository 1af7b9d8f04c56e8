"""What a diagnosis returns."""

from __future__ import annotations

from collections.abc import Hashable
from enum import Enum, auto

from msgspec import Struct

from hangless.record._verdict import Verdict


class Action(Enum):
    """What the monitor is to do about a finding."""

    RAISE = auto()
    """Fail the groups now."""
    WARN = auto()
    """Log the message once; the job may yet recover."""


class Finding(Struct, frozen=True):
    """A verdict, the groups that it concerns, and whether to raise it or only to log it."""

    action: Action
    verdict: Verdict
    groups: frozenset[str]
    """Keys of the groups that it concerns."""
    waiting: tuple[int, ...] = ()
    """The ranks that it holds up. In a warning that is no stall, the ranks that it is about."""
    inspect: tuple[int, ...] = ()
    """Ranks whose fresh stacks could change this finding or its text."""
    stall: bool = False
    """A warning about a wait, which deserves a line when the wait ends."""
    blameless: bool = False
    """The whole job was told to stop, so there is nothing to report."""
    topic: Hashable = None
    """Of the warnings with one topic, only the first is logged. Without a topic, the message serves."""

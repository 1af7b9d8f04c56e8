"""The verdict: what went wrong and whose fault it is.

A pickled `CollectiveError` refers to `Verdict` and `Cause` by this module's path, so they must stay here.
"""

from __future__ import annotations

from enum import Enum

from msgspec import Struct

REPORT_LINE = "\n\n  Report: "
"""Begins the line of a verdict's message that says where its report is."""
UNKNOWN_CAUSE = "cannot finish, and its cause is unknown"
"""In the headline of the verdict that a rank gives itself when no diagnosis has given it one."""


class Word(str, Enum):
    """An enum that prints as its value on every Python version."""

    def __str__(self) -> str:
        return str(self.value)


class Cause(Word):
    """Why a group failed. docs/reference/causes.md says what to do about each."""

    DIED = "died"
    EXITED = "exited"
    RAISED = "raised"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    ABSENT = "absent"
    FROZEN = "frozen"
    ABORTED = "aborted"
    UNREACHABLE = "unreachable"
    TRANSPORT = "transport"


class Area(Word):
    """Where a fault lies. It decides between a fix, a retry and draining a host."""

    CODE = "code"
    SETUP = "setup"
    HARDWARE = "hardware"


class Verdict(Struct, frozen=True, cache_hash=True):
    """One failure, told in the same way to every rank that it reaches."""

    cause: Cause
    culprits: tuple[int, ...]
    """Sorted global ranks; empty when none can be singled out."""
    message: str
    """For people: its first line states the cause. The wording is not stable."""

    def __str__(self) -> str:
        return self.message


def headline(verdict: Verdict) -> str:
    """The first line of the message, which states the cause."""
    return verdict.message.partition("\n")[0]


def is_undiagnosed(verdict: Verdict) -> bool:
    """Whether a rank has given itself this verdict. It writes no report on it, and publishes no event."""
    return verdict.cause is Cause.TRANSPORT and UNKNOWN_CAUSE in headline(verdict)

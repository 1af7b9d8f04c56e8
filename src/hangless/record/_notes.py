"""What a rank appends to its ledger behind the ring: everything that is rare or has no fixed size."""

from __future__ import annotations

import time

from msgspec import Struct, field

from hangless.record._snapshot import Abort, Arguments, Departure, Grace, Membership, Signal, Site
from hangless.record._verdict import Verdict


class _Note(Struct, frozen=True, omit_defaults=True):
    """The base of all notes.

    A note's tag is part of the ledger's format. Readers skip tags that they do not know, so a changed
    tag would lose its notes in silence.
    """


class Identity(_Note, frozen=True, tag="Identity"):
    """Always the first note."""

    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    started: int
    """The process's start time in clock ticks, which tells it from a later one with its pid."""
    buffer_size: int
    heartbeat_timeout: float
    libraries: tuple[str, ...] = ()
    """Folders whose code is not the user's."""


class NewSite(_Note, frozen=True, tag="NewSite"):
    index: int
    site: Site


class Joined(_Note, frozen=True, tag="Joined"):
    group: int
    membership: Membership


class Described(_Note, frozen=True, tag="Described"):
    operation: int
    arguments: Arguments


class Broken(_Note, frozen=True, tag="Broken"):
    operation: int
    error: str
    at: float = field(default_factory=time.monotonic)


class SpansHosts(_Note, frozen=True, tag="SpansHosts"):
    pass


class Aborted(_Note, frozen=True, tag="Aborted"):
    group: int
    abort: Abort


class Failed(_Note, frozen=True, tag="Failed"):
    group: int
    verdict: Verdict
    at: float
    issued: int
    completed: int


class LeftGroup(_Note, frozen=True, tag="LeftGroup"):
    group: int
    departure: Departure
    issued: int
    completed: int


class Shrunk(_Note, frozen=True, tag="Shrunk"):
    group: int
    members: tuple[int, ...]


class LeftJob(_Note, frozen=True, tag="LeftJob"):
    departure: Departure


class Graced(_Note, frozen=True, tag="Graced"):
    """Written when the section begins, and again when it ends."""

    index: int
    grace: Grace


class Signalled(_Note, frozen=True, tag="Signalled"):
    signal: Signal


Note = (
    Identity
    | NewSite
    | Joined
    | Described
    | Broken
    | SpansHosts
    | Aborted
    | Failed
    | LeftGroup
    | Shrunk
    | LeftJob
    | Graced
    | Signalled
)

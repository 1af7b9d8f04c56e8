"""Notes: what a rank appends to its ledger, behind the ring of calls.

They hold everything that is rare or has no fixed size. A `group` in a note is the index under which `Joined`
introduced it, and an `operation` is the id of a call.
"""

from __future__ import annotations

import math
import time
import zlib

from msgspec import DecodeError, Struct, field, msgpack

from hangless.record._layout import NOTE_PREFIX
from hangless.record._snapshot import (
    Abort,
    Arguments,
    Departure,
    Gpu,
    GpuFault,
    Grace,
    Link,
    Membership,
    Signal,
    Site,
)
from hangless.record._verdict import Verdict


class _Note(Struct, frozen=True, omit_defaults=True):
    """The base of all notes.

    A note's tag is part of the ledger's format. Readers skip tags that they do not know, so a changed
    tag would lose its notes in silence. A note that must change in more than a new field gets a new type,
    and the old type stays for the old ledgers.

    When the ledger is compacted, only the latest note of each type stays, unless `_compaction.py` says more.
    """


class Identity(_Note, frozen=True, tag="Identity"):
    """Says whose ledger this is. It is always the first note."""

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
    warn_after: float = math.inf
    """That of the rank's first group. It applies while no call is pending. Infinity means never."""
    idle_timeout: float = math.inf
    role: str = ""
    """Empty for a job that was launched. See `JobInfo.role`."""


class NewSite(_Note, frozen=True, tag="NewSite"):
    """Introduces a call site, to which records then refer by its index."""

    index: int
    site: Site


class Joined(_Note, frozen=True, tag="Joined"):
    """Introduces a group, to which records and notes then refer by its index."""

    group: int
    membership: Membership


class Described(_Note, frozen=True, tag="Described"):
    """Adds to a call the arguments that do not fit its record."""

    operation: int
    arguments: Arguments


class Broken(_Note, frozen=True, tag="Broken"):
    """The engine gave up on a call, with this error."""

    operation: int
    error: str
    at: float = field(default_factory=time.monotonic)


class SpansHosts(_Note, frozen=True, tag="SpansHosts"):
    """The job has ranks on other hosts."""


class Aborted(_Note, frozen=True, tag="Aborted"):
    """This rank aborted a group."""

    group: int
    abort: Abort


class Failed(_Note, frozen=True, tag="Failed"):
    """This rank received a group's verdict.

    The note holds the group's last counts, since its records may be overwritten from here on.
    """

    group: int
    verdict: Verdict
    at: float
    issued: int
    completed: int


class LeftGroup(_Note, frozen=True, tag="LeftGroup"):
    """This rank left a group. Like `Failed`, the note holds the group's last counts."""

    group: int
    departure: Departure
    issued: int
    completed: int


class Shrunk(_Note, frozen=True, tag="Shrunk"):
    """A shrink of the group ended with these members, this rank among them."""

    group: int
    members: tuple[int, ...]


class CapturedUnseen(_Note, frozen=True, tag="CapturedUnseen"):
    """A CUDA graph has captured calls of this group, and no record shows when its replays run them."""

    group: int


class LeftJob(_Note, frozen=True, tag="LeftJob"):
    """This rank left the whole job."""

    departure: Departure


class Graced(_Note, frozen=True, tag="Graced"):
    """A `hangless.grace` section. It is written when the section begins, and again when it ends."""

    index: int
    grace: Grace


class Signalled(_Note, frozen=True, tag="Signalled"):
    """A SIGINT or SIGTERM reached this rank."""

    signal: Signal


class Linked(_Note, frozen=True, tag="Linked"):
    """The other jobs that this rank's process is in. It replaces the earlier note of its kind."""

    links: tuple[Link, ...]


class UsesGpus(_Note, frozen=True, tag="UsesGpus"):
    """The GPUs that this rank's process uses. It replaces the earlier note of its kind."""

    gpus: tuple[Gpu, ...]


class GpuFailed(_Note, frozen=True, tag="GpuFailed"):
    """The faults of this rank's GPU. It replaces the earlier note of its kind."""

    faults: tuple[GpuFault, ...]


AboutGroup = Joined | Aborted | Failed | LeftGroup | Shrunk | CapturedUnseen
AboutCall = Described | Broken
_AboutRank = Identity | SpansHosts | LeftJob | Graced | Signalled | Linked | UsesGpus | GpuFailed
Note = _AboutRank | NewSite | AboutGroup | AboutCall
_decode = msgpack.Decoder(Note).decode


def encode(value: Struct) -> bytes:
    """A note or a trace as a ledger stores it: its length, its checksum and its MessagePack."""
    body = msgpack.encode(value)
    return NOTE_PREFIX.pack(len(body), zlib.crc32(body)) + body


def body_at(data: bytes, offset: int) -> bytes:
    """The MessagePack of the note or trace at this offset. It is empty if that is not whole."""
    start = offset + NOTE_PREFIX.size
    if start > len(data):
        return b""
    length, checksum = NOTE_PREFIX.unpack_from(data, offset)
    body = data[start : start + length]
    return body if zlib.crc32(body) == checksum else b""


def decode_all(data: bytes) -> tuple[list[Note], int]:
    """The notes up to the first that is not whole, and the number of bytes that they take."""
    found = []
    offset = 0
    while body := body_at(data, offset):
        offset += NOTE_PREFIX.size + len(body)
        try:
            found.append(_decode(body))
        except DecodeError:  # A newer release may write other notes.
            continue
    return found, offset

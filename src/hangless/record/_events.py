"""The event: one warning, verdict, restart or recovery, as one line of JSON.

Hooks and other programs read these lines. A field may be added, with a default, but none may go or change its
meaning. docs/reference/events.md describes each.
"""

from __future__ import annotations

import os
from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hangless.record._layout import UnreadableError
from hangless.record._verdict import Area, Cause, Word
from hangless.record._versions import check_version
from hangless.system._json import from_json, to_json

FORMAT: Literal["hangless-event"] = "hangless-event"
VERSION = 1


class EventKind(Word):
    """What has happened."""

    WARNING = "warning"
    VERDICT = "verdict"
    RESTART = "restart"
    """`hangless run` has started the ranks again."""
    RECOVERY = "recovery"
    """The job moves again: after a stall, a restart or a shrink."""


class Device(Struct, frozen=True):
    """A culprit's GPU."""

    rank: int
    host: str
    index: int
    """Its number in the rank's process, which depends on CUDA_VISIBLE_DEVICES."""
    name: str = ""
    pci_address: str = ""
    uuid: str = ""


class _Envelope(Struct, frozen=True):
    """The fields that every version has. They are decoded first, to check the version."""

    format: Literal["hangless-event"]
    version: int


class Event(_Envelope, frozen=True):
    """One line of an event file, and the input of the `on_verdict` command."""

    id: str
    """Random. Two lines with one id are copies of one event."""
    time: Annotated[datetime, Meta(tz=True)]
    kind: EventKind
    job: str
    """The job's name, which is the same on all hosts. Each start of the ranks has its own.

    It is empty if the ranks had made no group.
    """
    written_on: str
    """The host that wrote the event. It need not be at fault."""
    summary: str
    """One line for people. The wording is not stable."""
    message: str
    """The whole text, of which `summary` is the first line."""
    cause: Cause | None = None
    culprits: tuple[int, ...] = ()
    """Sorted global ranks."""
    hosts: tuple[str, ...] = ()
    """The culprits' hosts, each once."""
    devices: tuple[Device, ...] = ()
    points_to: Area | None = None
    """None if the evidence does not tell."""
    scheduler: str | None = None
    """As in "slurm"."""
    scheduler_job_id: str | None = None


def new_event(kind: EventKind, message: str, **details: Any) -> Event:
    """An event of this moment. Its publisher adds the job, the host and the scheduler."""
    summary = message.partition("\n")[0]
    now = datetime.now(timezone.utc)
    return Event(FORMAT, VERSION, os.urandom(8).hex(), now, kind, "", "", summary, message, **details)


def followed_by(event: Event, kind: EventKind, message: str) -> Event:
    """A new event about the same fault, such as the restart after a verdict."""
    fault = ("cause", "culprits", "hosts", "devices", "points_to")
    return new_event(kind, message, **{name: getattr(event, name) for name in fault})


def encode_event(event: Event) -> bytes:
    """One line of ASCII, with its line end."""
    return f"{to_json(event)}\n".encode()


def decode_event(line: bytes | str) -> Event:
    """Raises UnreadableError for anything but a whole event of this release or an earlier one."""
    try:
        check_version("record of an event", from_json(line, _Envelope).version, VERSION)
        return from_json(line, Event)
    except UnreadableError:
        raise
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"not a whole hangless event ({error})") from None

"""The report: a job's verdicts, and the snapshot that the first was drawn from, as JSON."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hangless.record._layout import UnreadableError
from hangless.record._snapshot import JobSnapshot, Membership
from hangless.record._verdict import Verdict
from hangless.record._versions import check_version

VERSION = 1
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""For each earlier version, what turns a report's JSON into that of the next version."""
FILE_NAME = "report.json"
_MAX_UNABRIDGED_MEMBERS = 64
"""Of a larger group, only the first rank's view is stored with the members and the verdict's text."""


class _Envelope(Struct, frozen=True):
    """The fields that every version of the report has. They are decoded first, to check the version."""

    format: Literal["hangless-report"]
    version: int


class Report(_Envelope, frozen=True):
    """The content of a job's report.json."""

    job: str
    verdict: Verdict
    later_verdicts: tuple[Verdict, ...]
    snapshot: JobSnapshot


def read_report(path: Path) -> Report:
    return decode_report(path.read_bytes())


def decode_report(data: bytes | str) -> Report:
    """Raises UnreadableError for anything but a whole report of this release or an earlier one."""
    try:
        version = msgspec.json.decode(data, type=_Envelope).version
        check_version("report", version, VERSION)
        if version < VERSION:
            data = _migrated(data, version)
        return _with_views(msgspec.json.decode(data, type=Report), _restored)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableError(f"not a whole hangless report ({error})") from None


def _migrated(data: bytes | str, version: int) -> bytes:
    """The JSON of a report of an earlier version, as this release would have written it."""
    stored = msgspec.json.decode(data)
    try:
        for step in range(version, VERSION):
            stored = _MIGRATIONS[step](stored) | {"version": step + 1}
    except (LookupError, TypeError) as error:
        raise UnreadableError(f"not a whole hangless report of version {version} ({error!r})") from None
    return msgspec.json.encode(stored)


def _with_views(report: Report, change: Callable[[Membership, Membership], Membership]) -> Report:
    """Applies `change` to each view of a large group but the first, which is its second argument."""
    firsts: dict[str, Membership] = {}

    def changed(view: Membership) -> Membership:
        first = firsts.get(view.key)
        if first is None and len(view.members) > _MAX_UNABRIDGED_MEMBERS:
            firsts[view.key] = view
        return view if first is None else change(view, first)

    ranks = tuple(replace(rank, groups=tuple(map(changed, rank.groups))) for rank in report.snapshot.ranks)
    return replace(report, snapshot=replace(report.snapshot, ranks=ranks))


def _abridged(view: Membership, first: Membership) -> Membership:
    """The view without what the first one holds too. Otherwise a report grows with the square of the job."""
    if view.verdict and view.verdict == first.verdict:
        view = replace(view, verdict=Verdict(view.verdict.cause, (), ""))
    return replace(view, members=())


def _restored(view: Membership, first: Membership) -> Membership:
    """Undoes `_abridged`."""
    if view.verdict and not view.verdict.message:
        view = replace(view, verdict=first.verdict)
    return replace(view, members=view.members or first.members)


def add_to_report(folder: Path, verdict: Verdict, snapshot: JobSnapshot) -> None:
    """Writes the job's one report, or adds a later verdict to it. A reader never sees half of either."""
    path = folder / FILE_NAME
    try:
        report = read_report(path)
    except (OSError, UnreadableError):
        report = Report("hangless-report", VERSION, folder.name, verdict, (), snapshot)
    else:
        if verdict in (report.verdict, *report.later_verdicts):
            return
        report = replace(report, later_verdicts=(*report.later_verdicts, verdict))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    # Written under another name and then renamed, which replaces the old report in one step.
    fd, draft = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=folder)
    try:
        with open(fd, "wb") as file:
            file.write(msgspec.json.encode(_with_views(report, _abridged)))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)

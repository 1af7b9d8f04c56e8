"""The report: a job's verdicts, and the snapshot that the first was drawn from, as JSON."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from hangless.record._layout import UnreadableError
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict

VERSION = 1
FILE_NAME = "report.json"


class _Envelope(Struct, frozen=True):
    format: Literal["hangless-report"]
    version: int


class Report(_Envelope, frozen=True):
    job: str
    verdict: Verdict
    later_verdicts: tuple[Verdict, ...]
    snapshot: JobSnapshot


def read_report(path: Path) -> Report:
    return decode_report(path.read_bytes())


def decode_report(data: bytes | str) -> Report:
    try:
        version = msgspec.json.decode(data, type=_Envelope).version
        if version != VERSION:
            raise UnreadableError(f"a report of format version {version}, which needs a newer hangless")
        return msgspec.json.decode(data, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableError(f"not a whole hangless report ({error})") from None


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
        report = msgspec.structs.replace(report, later_verdicts=(*report.later_verdicts, verdict))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=folder)
    try:
        with open(fd, "wb") as file:
            file.write(msgspec.json.encode(report))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)

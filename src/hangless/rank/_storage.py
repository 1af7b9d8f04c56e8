"""Finds a place for a rank's ledger. A disk that cannot be used costs detail, never the job."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from hangless import _native
from hangless.diagnosis._text import clean
from hangless.record import _folders as folders
from hangless.record._notes import Identity
from hangless.record._writer import LedgerWriter

_ADVICE = "Set HANGLESS_DIR to a folder with room that this user can write to."


class Storage(NamedTuple):
    """A rank's open ledger, and where the job's files go. The folders are None if no disk could be used."""

    ledger: LedgerWriter
    ledger_folder: Path | None
    report_folder: Path | None
    warning: str | None


def _open_in(folder: Path, identity: Identity) -> LedgerWriter:
    """Creates the ledger in this folder, or raises and leaves nothing behind."""
    fd = -1
    try:
        fd = folders.create_ledger_file(folder, identity.rank)
        return LedgerWriter(fd, identity)
    except OSError:
        with contextlib.suppress(OSError):
            if fd >= 0:
                os.close(fd)
                folders.ledger_path(folder, identity.rank).unlink()
            folder.rmdir()  # It fails, as it should, if another rank has a ledger there.
        raise


def _open_in_memory(identity: Identity) -> LedgerWriter:
    """It raises only on a limit of the process, which no other place would get round."""
    fd = _native.memfd("hangless-ledger")
    try:
        return LedgerWriter(fd, identity)
    except OSError:
        os.close(fd)
        raise


def open_storage(chosen: str | None, identity: Identity) -> Storage:
    """Opens the ledger in the `chosen` folder, failing that in a local one, and failing that in memory."""
    wanted = folders.chosen_root(chosen) / identity.job
    local = folders.local_root() / identity.job
    # Each place is a folder for ledgers and one for the report. A ledger is a mapped file, and on a
    # network file system it could stall every call.
    places = [(local, wanted)] if folders.is_on_network(wanted) else [(wanted, wanted), (local, local)]
    problem = None
    for ledger_folder, report_folder in dict.fromkeys(places):
        try:
            ledger = _open_in(ledger_folder, identity)
        except OSError as error:
            problem = problem or f"cannot write to {_shown(ledger_folder.parent)} ({error.strerror or error})"
        else:
            warning = f"{problem}; using {_shown(local.parent)}. {_ADVICE}" if problem else None
            return Storage(ledger, ledger_folder, report_folder, warning)
    ledger = _open_in_memory(identity)
    warning = f"{problem}; the job runs, but will leave no ledger and no report. {_ADVICE}"
    return Storage(ledger, None, None, warning)


def _shown(folder: Path) -> str:
    return clean(str(folder))

"""How `hangless run` and its host's monitor agree which of them publishes a job's next verdict.

Whoever publishes a verdict first creates the job's next numbered symbolic link in the run's folder. The link
holds the verdict's key, or the word "launcher". Creating it is atomic, so only one of the two wins.
If the folder cannot be used, the claim succeeds, since two events are better than none.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path

from hangless.record._folders import claim_message, is_message_claimed
from hangless.record._run_folder import KEPT_PREFIX, RunFolder
from hangless.record._verdict import Verdict

_LAUNCHER = "launcher"
_LAUNCHERS_MARK = "the launcher has published the last verdict"


def verdict_key(verdict: Verdict) -> str:
    return hashlib.blake2b(ascii(verdict.message).encode(), digest_size=8).hexdigest()


class EventClaims:
    """The claims on one job's verdicts. Outside `hangless run` there is no `folder`, and all succeed."""

    def __init__(self, folder: RunFolder | None, job: str, ledger_folder: str | None) -> None:
        self._prefix = folder.path / f"{KEPT_PREFIX}{job}" if folder else None
        self._ledger_folder = Path(ledger_folder) if ledger_folder else None

    def claim_for_monitor(self, verdict: Verdict) -> bool:
        """False if the launcher has published the job's end. Also call it for another host's verdict."""
        if self._ledger_folder and is_message_claimed(self._ledger_folder, _LAUNCHERS_MARK):
            return False
        key = verdict_key(verdict)
        holders = (self._take(number, key) for number in itertools.count())
        return next(holder for holder in holders if holder in (key, _LAUNCHER)) == key

    def claim_for_launcher(self, outlived: Collection[str]) -> bool:
        """Whether the monitors have published no verdict but those with these keys, and now will not."""
        holders = (self._take(number, _LAUNCHER) for number in itertools.count())
        if next(holder for holder in holders if holder not in outlived) != _LAUNCHER:
            return False
        if self._ledger_folder:  # A slow monitor may outlast the run's folder.
            claim_message(self._ledger_folder, _LAUNCHERS_MARK)
        return True

    def published(self) -> set[str]:
        """The keys of the verdicts that the monitors have published."""
        holders: set[str] = set()
        with contextlib.suppress(OSError):
            for number in itertools.count():
                holders.add(os.readlink(f"{self._prefix}.{number}"))
        return holders - {_LAUNCHER}

    def note_job_ended(self) -> None:
        """Says that a job on several hosts has ended on all, so that its monitors have no verdict to add."""
        self._take("ended", "monitor")

    def has_job_ended(self) -> bool:
        return os.path.islink(f"{self._prefix}.ended")

    def _take(self, name: int | str, claimant: str) -> str:
        """Creates that link unless it exists. Returns who has it."""
        if self._prefix:
            with contextlib.suppress(OSError):
                with contextlib.suppress(FileExistsError):
                    os.symlink(claimant, f"{self._prefix}.{name}")
                return os.readlink(f"{self._prefix}.{name}")
        return claimant

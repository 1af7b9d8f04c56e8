"""Follows the verdicts on watched groups for `hangless run`. No rank raises them, or may ever end."""

from __future__ import annotations

import time

from hangless.cli._terminal import print_notice, print_verdict
from hangless.record._run_folder import RunFolder
from hangless.record._verdict import Cause, Verdict

# After a verdict the ranks get this long to end by themselves, or to catch torch's error.
_SETTLE_DELAY = 2.0
# A rank that has let an error through gets this long to exit. The verdict then comes after its traceback.
_EXIT_DELAY = 10.0


class WatchedVerdicts:
    """The verdicts of one attempt. A job may get over one, and have another later."""

    def __init__(self, folder: RunFolder) -> None:
        self.printed: set[Verdict] = set()
        self._folder = folder
        self._seen_at: dict[Verdict, float] = {}

    @property
    def latest(self) -> Verdict | None:
        return next(reversed(self._folder.watched_failures()), None)

    def after_those_outlived(self) -> Verdict | None:
        """If the job has outlived any verdict: the next one, or else the last of those."""
        if not self.printed:
            return None
        return next(
            (each for each in self._folder.watched_failures() if each not in self.printed), self.latest
        )

    def _is_older(self, verdict: Verdict, seconds: float) -> bool:
        now = time.monotonic()
        return now >= self._seen_at.setdefault(verdict, now) + seconds

    def proof(self) -> Verdict | None:
        """The first verdict that proves that the job cannot go on."""
        for verdict in self._folder.proved_failures():
            if verdict.cause is not Cause.EXITED:
                return verdict
            # Gloo raises once that rank's process has ended, and the program may be made to expect that.
            if self._is_older(verdict, _SETTLE_DELAY) and not any(
                state.got_error for state in self._folder.states()
            ):
                return verdict
        return None

    def _is_outlived(self, verdict: Verdict) -> bool:
        is_exiting = any(state.got_error and state.left for state in self._folder.states())
        return self._is_older(verdict, _EXIT_DELAY if is_exiting else _SETTLE_DELAY)

    def print_new(self, *, ends_on_proof: bool) -> None:
        """Prints each verdict that the job has outlived."""
        why = (
            ", since the job may yet go on" if ends_on_proof else "; hangless run --watch ends a job on proof"
        )
        for verdict in self._folder.watched_failures():
            if verdict not in self.printed and self._is_outlived(verdict):
                self.printed.add(verdict)
                if self._folder.claim_printing(verdict.message):
                    print_verdict(f"hangless: {verdict.message}", stderr=True)
                    print_notice(f"the ranks are left running{why}")

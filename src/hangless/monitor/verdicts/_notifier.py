"""Tells this host's ranks what a judge has found, each thing once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hangless.monitor._protocol import Fail, Gone, Log, Message
from hangless.monitor.net._messages import GroupFailure
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict


class Notifier:
    def __init__(
        self,
        tell: Callable[[int, Message], bool],
        announce: Callable[[JobSnapshot, GroupFailure], None] = lambda job, ruling: None,
    ) -> None:
        self.decided: dict[str, Verdict] = {}
        self.has_ruled = False
        self._tell = tell
        self._announce = announce
        self._told: set[tuple[int, int | str]] = set()
        self._verdicts: set[Verdict] = set()

    def spread_deaths(self, job: JobSnapshot, dead: Sequence[int]) -> None:
        for rank in job.ranks:
            if not (rank.death or rank.left or rank.silence):
                for gone in dead:
                    self._tell_once(rank.rank, gone, Gone(gone))

    def deliver(self, job: JobSnapshot, rulings: Sequence[GroupFailure]) -> None:
        for ruling in rulings:
            self.has_ruled = True
            # For a moment there may be two hubs, each with its own words for the same failure.
            is_repeated = bool(ruling.completed) and ruling.completed.keys() <= self.decided.keys()
            for key in ruling.completed:
                self.decided.setdefault(key, ruling.verdict)
            for rank in job.ranks:
                for view in rank.groups:
                    if view.key in ruling.completed and not view.left and not view.verdict:
                        fail = Fail(self.decided[view.key], (view.key,), ruling.completed[view.key])
                        self._tell_once(rank.rank, view.key, fail)
            if not (ruling.blameless or is_repeated or ruling.verdict in self._verdicts):
                self._verdicts.add(ruling.verdict)
                self._announce(job, ruling)

    def log(self, rank: int, text: str) -> None:
        self._tell(rank, Log(text))

    def _tell_once(self, rank: int, subject: int | str, message: Message) -> None:
        if (rank, subject) not in self._told and self._tell(rank, message):
            self._told.add((rank, subject))

"""The result of `explain`, which is the same type for reports, ledgers, dumps and logs."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hangless.importers._result import Certainty, Quote
from hangless.record._verdict import Area, Cause, Verdict


class Explanation(Struct):
    """The verdict on a job, and the evidence behind it.

    This is what `--json` prints. Fields may be added, but none may go or change its meaning.
    """

    cause: Cause | None
    culprits: tuple[int, ...]
    message: str
    later_verdicts: tuple[Verdict, ...]
    job: str
    source: Literal["report", "ledgers", "dumps", "logs"]
    files: list[str]
    world_size: int
    missing_ranks: list[int]
    running: bool
    other_jobs: int
    warnings: list[str]
    certainty: Certainty | None = None
    """This and the fields after it are for dumps and logs only."""
    suspects: tuple[int, ...] = ()
    missing_evidence: list[str] = []
    evidence: tuple[Quote, ...] = ()
    points_to: Area | None = None
    hosts: tuple[str, ...] = ()
    world_size_known: bool = True

    @property
    def verdicts(self) -> list[Verdict]:
        """All verdicts, the first one first. Empty for a healthy job."""
        first = [Verdict(self.cause, self.culprits, self.message)] if self.cause else []
        return [*first, *self.later_verdicts]

"""What goes into the verdict on a job that did not use hangless, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict, Word


class Certainty(Word):
    """How far the records support a verdict."""

    CERTAIN = "certain"
    """The records prove it."""
    LIKELY = "likely"
    """The records show it, unless the job was about to move on."""
    POSSIBLE = "possible"
    """It rests on records that are missing."""
    UNKNOWN = "unknown"
    """Something failed, and the records do not show why."""


_MESSAGE_PREFIXES = {Certainty.LIKELY: "likely: ", Certainty.POSSIBLE: "possible: "}


@dataclass
class ImportedJob:
    """A job as far as its dumps or logs show it."""

    job: JobSnapshot  # It has every rank. Those that left no record are marked as silent.
    source_name: str  # What messages call a rank's record: "dump" or "watchdog line".
    # The keys of groups that may have more members than are known.
    incomplete_groups: set[str] = field(default_factory=set)
    # Ranks whose file is unreadable. They were at least alive to write it.
    damaged: set[int] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)  # A sentence for each kind of missing evidence.


@dataclass(frozen=True)
class Conclusion:
    """A verdict with its certainty."""

    verdict: Verdict
    certainty: Certainty
    suspects: tuple[int, ...] = ()
    """Where to look, when the evidence is too thin for culprits."""


@dataclass(frozen=True)
class Result:
    """All that `hangless explain` shows about an imported job. `verdict` is None if no fault was seen."""

    job: JobSnapshot
    verdict: Verdict | None
    message: str
    certainty: Certainty
    suspects: tuple[int, ...]
    missing_ranks: list[int]
    missing_evidence: list[str]


def conclude(
    cause: Cause, culprits: Iterable[int], certainty: Certainty, headline: str, *blocks: Sequence[str]
) -> Conclusion:
    """A `Conclusion` whose message is the headline, followed by the blocks of lines."""
    return Conclusion(Verdict(cause, tuple(sorted(culprits)), text.compose(headline, *blocks)), certainty)


def build_result(imported: ImportedJob, conclusion: Conclusion | None) -> Result:
    """The final result, with the certainty and the missing evidence added to the message.

    They are in the message itself so that they stay with it wherever it is pasted.
    """
    missing = _missing_ranks(imported, conclusion)
    gaps = list(imported.gaps)
    if missing:
        gaps.insert(0, f"No usable {imported.source_name} from {text.ranks(missing)}.")
    if conclusion:
        certainty = conclusion.certainty
        message = _MESSAGE_PREFIXES.get(certainty, "") + conclusion.verdict.message
    else:
        certainty = _certainty_of_no_fault(missing, gaps)
        message = (
            f"no fault seen: in these {imported.source_name}s the ranks' calls agree, "
            "and none is left waiting"
        )
    heading = f"Certainty: {certainty}."
    if gaps:
        heading += " Missing evidence:"
    message += text.compose("", [heading, *(f"- {gap}" for gap in gaps)])
    verdict = replace(conclusion.verdict, message=message) if conclusion else None
    suspects = conclusion.suspects if conclusion else ()
    return Result(imported.job, verdict, message, certainty, suspects, missing, gaps)


def _missing_ranks(imported: ImportedJob, conclusion: Conclusion | None) -> list[int]:
    """The ranks of which the input says nothing."""
    logged: set[int] = set()
    # These causes come from lines about the culprit itself. It is not missing, although they show no call.
    if conclusion and conclusion.verdict.cause in (Cause.RAISED, Cause.DIED, Cause.FROZEN):
        logged = set(conclusion.verdict.culprits)
    return [rank.rank for rank in imported.job.ranks if rank.silence and rank.rank not in logged]


def _certainty_of_no_fault(missing: list[int], gaps: list[str]) -> Certainty:
    if missing:
        return Certainty.POSSIBLE
    return Certainty.LIKELY if gaps else Certainty.CERTAIN

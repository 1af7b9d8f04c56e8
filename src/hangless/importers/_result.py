"""What goes into the verdict on a job that did not use hangless, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Cause, Verdict, Word


class Certainty(Word):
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
    job: JobSnapshot
    """With every rank; those that left nothing are silent."""
    source_name: str
    """What a rank leaves: "dump" or "watchdog line"."""
    incomplete_groups: set[str] = field(default_factory=set)
    """Groups that may have more members than are known."""
    damaged: set[int] = field(default_factory=set)
    """Silent ranks that did leave a file, and so were alive to write it."""
    gaps: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    certainty: Certainty
    suspects: tuple[int, ...] = ()
    """Where to look, when the evidence is too thin for culprits."""


@dataclass(frozen=True)
class Result:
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
    return Conclusion(Verdict(cause, tuple(sorted(culprits)), text.compose(headline, *blocks)), certainty)


def build_result(imported: ImportedJob, conclusion: Conclusion | None) -> Result:
    """Puts the certainty and the gaps into the message too, so that they travel wherever it is pasted."""
    # These causes come from a rank's own lines, although those show no call.
    is_from_own_lines = conclusion and conclusion.verdict.cause in (Cause.RAISED, Cause.DIED, Cause.FROZEN)
    logged = set(conclusion.verdict.culprits if conclusion and is_from_own_lines else ())
    missing = [rank.rank for rank in imported.job.ranks if rank.silence and rank.rank not in logged]
    gaps = [f"No usable {imported.source_name} from {text.ranks(missing)}."] * bool(missing) + imported.gaps
    if conclusion:
        certainty = conclusion.certainty
        message = _MESSAGE_PREFIXES.get(certainty, "") + conclusion.verdict.message
    else:
        certainty = Certainty.POSSIBLE if missing else Certainty.LIKELY if gaps else Certainty.CERTAIN
        message = f"no fault seen: in these {imported.source_name}s the ranks' calls agree, and none is left waiting"
    lines = [f"Certainty: {certainty}.{' Missing evidence:' * bool(gaps)}", *(f"- {gap}" for gap in gaps)]
    message += text.compose("", lines)
    verdict = replace(conclusion.verdict, message=message) if conclusion else None
    return Result(
        imported.job, verdict, message, certainty, conclusion.suspects if conclusion else (), missing, gaps
    )

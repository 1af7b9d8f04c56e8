"""What goes into the verdict on a job that did not use hangless, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Area, Cause, Verdict, Word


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


class Quote(Struct, frozen=True):
    """A line of a log, or an entry of a dump, that a verdict rests on."""

    file: str
    line: int | None
    """Counted from 1. None in a dump."""
    text: str


_MESSAGE_PREFIXES = {Certainty.LIKELY: "likely: ", Certainty.POSSIBLE: "possible: "}
_AREA_SENTENCES = {
    Area.CODE: "This points to the code: the same run is likely to fail again until that is fixed.",
    Area.SETUP: "This points to the set-up: the job's resources or settings, and not to a broken host.",
    Area.HARDWARE: "This points to the hardware: keep the job off what is at fault, and run it again.",
    None: "The evidence does not show whether the fault lies in the code, the set-up or the hardware.",
}
_WATCH_NEXT_RUN = "Watch mode, which names the rank and its line: HANGLESS_WATCH=1, or hangless run --watch."
_MAX_QUOTES = 6
_MAX_QUOTE_LENGTH = 400


@dataclass
class ImportedJob:
    """A job as far as its dumps or logs show it."""

    job: JobSnapshot  # It has every rank. Those that left no record are marked as silent.
    source_name: str  # What messages call a rank's record: "dump" or "failure line".
    # The keys of groups that may have more members than are known.
    incomplete_groups: set[str] = field(default_factory=set)
    # Ranks whose file is unreadable. They were at least alive to write it.
    damaged: set[int] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)  # A sentence for each kind of missing evidence.
    is_size_known: bool = True  # Otherwise the job may have ranks above those in `job`.
    # What to turn on besides watch mode, if the evidence proves too thin. A sentence for each setting.
    next_run: list[str] = field(default_factory=list)
    # Ranks of which the input says something, although it may show none of their calls.
    mentioned: set[int] = field(default_factory=set, kw_only=True)


@dataclass(frozen=True)
class Conclusion:
    """A verdict with its certainty."""

    verdict: Verdict
    certainty: Certainty
    suspects: tuple[int, ...] = ()
    """Where to look, when the evidence is too thin for culprits."""
    area: Area | None = None
    hosts: tuple[str, ...] = ()
    """The hosts at fault. Empty if the fault is not a host's, or if its name is unknown."""
    quotes: tuple[Quote, ...] = ()
    """The most telling first."""
    assumptions: tuple[str, ...] = ()
    """What the verdict takes for granted, as sentences."""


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
    is_size_known: bool
    area: Area | None
    hosts: tuple[str, ...]
    quotes: tuple[Quote, ...]


def conclude(
    cause: Cause, culprits: Iterable[int], certainty: Certainty, headline: str, *blocks: Sequence[str]
) -> Conclusion:
    """A `Conclusion` whose message is the headline, followed by the blocks of lines."""
    return Conclusion(Verdict(cause, tuple(sorted(culprits)), text.compose(headline, *blocks)), certainty)


def build_result(imported: ImportedJob, conclusion: Conclusion | None) -> Result:
    """The final result, with the evidence, the certainty and what is missing added to the message.

    They are in the message itself so that they stay with it wherever it is pasted.
    """
    missing = [
        rank.rank for rank in imported.job.ranks if rank.silence and rank.rank not in imported.mentioned
    ]
    gaps = [*(conclusion.assumptions if conclusion else ()), *imported.gaps]
    if missing:
        gaps.insert(0, f"No usable {imported.source_name} from {text.ranks(missing)}.")
    quotes = tuple(dict.fromkeys(conclusion.quotes))[:_MAX_QUOTES] if conclusion else ()
    if conclusion:
        certainty = conclusion.certainty
        message = _MESSAGE_PREFIXES.get(certainty, "") + conclusion.verdict.message + _quoted(quotes)
    else:
        certainty = _certainty_of_no_fault(missing, gaps)
        message = (
            f"no fault seen: in these {imported.source_name}s the ranks' calls agree, "
            "and none is left waiting"
        )
    heading = f"Certainty: {certainty}."
    if gaps:
        heading += " Missing evidence:"
    is_thin = conclusion and certainty in (Certainty.POSSIBLE, Certainty.UNKNOWN)
    settings = [f"- {setting}" for setting in (_WATCH_NEXT_RUN, *imported.next_run)]
    message += text.compose(
        "",
        [_AREA_SENTENCES[conclusion.area]] if conclusion else [],
        [heading, *(f"- {gap}" for gap in gaps)],
        ["For the next run, turn on:", *settings] if is_thin else [],
    )
    return Result(
        job=imported.job,
        verdict=replace(conclusion.verdict, message=message) if conclusion else None,
        message=message,
        certainty=certainty,
        suspects=conclusion.suspects if conclusion else (),
        missing_ranks=missing,
        missing_evidence=gaps,
        is_size_known=imported.is_size_known,
        area=conclusion.area if conclusion else None,
        hosts=conclusion.hosts if conclusion else (),
        quotes=quotes,
    )


def _quoted(quotes: Sequence[Quote]) -> str:
    """The paragraph of evidence. Paths are shown without the folders that all of them share."""
    if not quotes:
        return ""
    folders = zip(*(quote.file.split("/")[:-1] for quote in quotes), strict=False)
    shared = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, folders))
    lines = ["", "", "  Evidence:"]
    for quote in quotes:
        place = quote.file.removeprefix(f"{shared}/") + (f":{quote.line}" if quote.line else "")
        lines.append("    " + text.clean(f"{place}: {quote.text}", _MAX_QUOTE_LENGTH))
    return "\n".join(lines)


def _certainty_of_no_fault(missing: list[int], gaps: list[str]) -> Certainty:
    if missing:
        return Certainty.POSSIBLE
    return Certainty.LIKELY if gaps else Certainty.CERTAIN

"""The verdicts that hangless itself has printed, which stand in the output of a job that used it.

Source: the headlines in `diagnosis/`. Keep the wording of earlier releases here when one changes.
"""

from __future__ import annotations

import re

from hangless.importers.logs._events import Blame, Event, Meaning, Process, Role, Weight
from hangless.importers.logs._facts import LogFacts
from hangless.importers.logs._message import Message
from hangless.importers.logs.formats._family import Family
from hangless.record._verdict import Area, Cause

FAMILY = Family()

_MAX_RANKS = 2**18  # How many ranks of one range are read.
_MAX_VERDICT_SIZE = 2**14
_RANKS = r"ranks? \d{1,6}(?:(?:-|, )\d{1,6}){0,200}(?: and \d+ more)?"
_CULPRITS = rf"(?P<culprits>{_RANKS})"
# How a headline begins. The first that fits counts.
_HEADLINES = [
    (re.compile(regex), cause)
    for regex, cause in (
        (rf"{_CULPRITS} died", Cause.DIED),
        (rf"{_CULPRITS} (?:raised|had a CUDA error|ran out of memory)", Cause.RAISED),
        (rf"{_CULPRITS} (?:aborted|was interrupted|[a-z ]+ with its own calls still pending)", Cause.ABORTED),
        (rf"{_CULPRITS} (?:exited|destroyed the|left to shrink)", Cause.EXITED),
        (rf"{_CULPRITS} (?:did not|finished|ha(?:s|ve) not made a call)", Cause.ABSENT),
        (r"no rank ha[sd] made|\w+ does not finish, and the calls of", Cause.ABSENT),
        (rf"{_CULPRITS} (?:is|are) (?:stopped|holding|silent|stuck|frozen)", Cause.FROZEN),
        (rf"(?:{_CULPRITS}|ranks) (?:called|passed|reached|created|made|disagree)", Cause.MISMATCH),
        (rf"(?:{_RANKS}|a rank) sent \d+ bytes", Cause.MISMATCH),
        (rf"deadlock: (?:{_CULPRITS} (?:waits? in|waits for itself))?", Cause.DEADLOCK),
        (rf"{_CULPRITS} (?:on .{{1,64}} )?cannot be reached", Cause.UNREACHABLE),
        (r"all ranks entered|a connection broke|\w+ does not finish", Cause.TRANSPORT),
    )
]
_MEANINGS = {
    cause: Meaning(
        Role.VERDICT,
        cause,
        Area.CODE if cause in (Cause.MISMATCH, Cause.DEADLOCK) else None,
        "The job printed this verdict itself. The rest of it follows the line below, and names the report.",
        Weight.PROOF,
    )
    for cause in Cause
}
# Warnings begin as verdicts do, but only a verdict ends by naming its report.
_END = re.compile(r"(?P<report>  Report: )|hangless(?: monitor)?: ")
# With these words, a verdict says that the ranks of its headline may be victims of some that it cannot see.
_DOUBT = "so the fault may lie"


def _read_headline(headline: str) -> tuple[Cause, tuple[int, ...]] | None:
    """The cause and culprits that the first line of a verdict states. None if it is no such line."""
    for pattern, cause in _HEADLINES:
        if found := pattern.match(headline):
            listed = (found.groupdict().get("culprits") or "").partition(" and ")[0]
            ranges = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)-?(\d*)", listed)]
            if sum(max(last - first, 0) for first, last in ranges) < _MAX_RANKS:
                return cause, tuple(rank for first, last in ranges for rank in range(first, last + 1))
    return None


@FAMILY.reads(r"hangless(?:\x20monitor)?:\x20", "hangless")
def _printed(facts: LogFacts, message: Message) -> None:
    if message.rest.startswith("starting the ranks again"):
        facts.note_restart(message)
        return
    start = message.found.end()
    end = _END.search(message.block.text, start, start + _MAX_VERDICT_SIZE)
    stated = _read_headline(message.rest) if end and end["report"] else None
    if not (end and stated):
        return
    cause, culprits = stated
    if _DOUBT in message.block.text[start : end.start()]:
        cause, culprits = Cause.TRANSPORT if cause is Cause.RAISED else cause, ()
    elif "side group" in message.rest:  # It numbers its ranks by itself.
        culprits = ()
    facts.layout.see_rank(max(culprits, default=0))
    # A program can catch the error, and go on without the culprits.
    what = message.rest.strip()
    facts.add(Event(_MEANINGS[cause], Process(), what, message.place, Blame(culprits), may_be_caught=True))

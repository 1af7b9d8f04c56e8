"""The words by which a verdict says which job a rank is in, where a process is in several."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hangless.diagnosis import _text as text
from hangless.record._snapshot import Link, RankSnapshot
from hangless.record._verdict import REPORT_LINE, Verdict

_FROM_OTHER_JOB = "The fault was found in another job, and reached this one through a process in both."
_LEGEND = "These ranks belong to other jobs:"
_UNSEEN = "so the fault may lie there"
_MAX_JOBS_SHOWN = 6


def from_other_job(verdict: Verdict, title: str) -> Verdict:
    """A verdict of the job with this title, as another job raises it. It has no culprits yet."""
    if _FROM_OTHER_JOB in verdict.message:  # It was only passing through that job.
        return replace(verdict, culprits=())
    title = text.clean(title, 80)
    headline, _, rest = verdict.message.partition("\n")
    rest = f"\n{rest}".rstrip().replace(REPORT_LINE, "\n\n  Report there: ")
    intro = f"{_FROM_OTHER_JOB}\n  Plain rank numbers below are those of {title}."
    return Verdict(verdict.cause, (), f"in {title}: {headline}\n\n  {intro}{rest}")


def with_home_jobs(verdict: Verdict, ranks: Iterable[RankSnapshot]) -> Verdict:
    """The verdict of a side group, or of helpers, with the job that each of its ranks belongs to.

    Any other verdict comes back unchanged.
    """
    if _LEGEND in verdict.message or _FROM_OTHER_JOB in verdict.message:
        return verdict
    homes = _homes(ranks)
    if not homes:
        return verdict
    message = verdict.message
    if verdict.culprits and all(rank in homes for rank in verdict.culprits):
        who = text.ranks(verdict.culprits)
        where = "; ".join(home for _, home in _by_job({rank: homes[rank] for rank in verdict.culprits}))
        # Only in the headline, and only where the words are not the start of a longer list of ranks.
        headline, newline, rest = message.partition("\n")
        headline = re.sub(rf"{who}(?![-,\d]| of )", lambda _: f"{who} ({where})", headline, count=1)
        message = headline + newline + rest
    return replace(verdict, message=_after_headline(message, _legend(homes)))


def other_jobs(ranks: Collection[RankSnapshot]) -> list[str]:
    """Lines on which jobs the ranks belong to, and on those that are waiting in another job."""
    waiting = [rank for rank in ranks if rank.waits_elsewhere and not (rank.left or rank.death)]
    return _legend(_homes(ranks)) + ([text.sentence(_wait_elsewhere(waiting))] if waiting else [])


def without_blame_for(verdict: Verdict, waiting: Collection[RankSnapshot]) -> Verdict:
    """The verdict without these culprits, which are themselves waiting in a job that cannot be seen."""
    if _UNSEEN in verdict.message:
        return verdict
    numbers = {rank.rank for rank in waiting}
    hosts = text.clean(", ".join(dict.fromkeys(rank.host for rank in waiting)), 80)
    lines = [
        text.sentence(f"{_wait_elsewhere(waiting)}, {_UNSEEN}"),
        f"To see whom that job waits for, run hangless status on {hosts}.",
    ]
    culprits = tuple(rank for rank in verdict.culprits if rank not in numbers)
    return Verdict(verdict.cause, culprits, _after_headline(verdict.message, lines))


def _wait_elsewhere(waiting: Collection[RankSnapshot]) -> str:
    """As in "rank 0 is waiting in job NAME"."""
    titles = dict.fromkeys(link.title for rank in waiting for link in rank.links if link.name)
    verb = "is" if len(waiting) == 1 else "are"
    who = text.ranks(rank.rank for rank in waiting)
    return f"{who} {verb} waiting in {text.clean(' or '.join(titles), 160)}"


def _homes(ranks: Iterable[RankSnapshot]) -> dict[int, Link]:
    """By rank, its place in the job that it was launched in, if that is not this one."""
    return {rank.rank: link for rank in ranks for link in rank.links if link.is_home}


def _legend(homes: dict[int, Link]) -> list[str]:
    rows = [f"{text.ranks(own)}: {home}" for own, home in _by_job(homes)]
    return [_LEGEND, *rows] if rows else []


def _by_job(homes: dict[int, Link]) -> list[tuple[list[int], str]]:
    """For each job, its ranks here, and what they are there."""
    jobs = text.fold((rank, (link.title, link.is_parent)) for rank, link in sorted(homes.items()))
    described = []
    for (title, is_parent), own in list(jobs.items())[:_MAX_JOBS_SHOWN]:
        home = f"{text.ranks(homes[rank].rank for rank in own)} of {text.clean(title, 80)}"
        if is_parent:
            home = f"async_save's {'helper' if len(own) == 1 else 'helpers'} for {home}"
        if program := homes[own[0]].program:
            home += f", {text.clean(program, 60)}"
        described.append((own, home))
    return described


def _after_headline(message: str, lines: Iterable[str]) -> str:
    """The message with a new first paragraph. The last one stays the next step."""
    headline, newline, rest = message.partition("\n")
    return "\n".join([headline, "", *(f"  {line}" for line in lines)]) + newline + rest

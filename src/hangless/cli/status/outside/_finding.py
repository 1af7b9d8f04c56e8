"""Decides which ranks stand apart, from what the samples show. It does no I/O.

Stacks show where ranks are, but not what they wait for, nor that they will stay. So nothing here is certain.
"""

from __future__ import annotations

from dataclasses import dataclass

from hangless.cli.status.outside._numbering import LocalJob
from hangless.cli.status.outside._sampling import RankReading, State
from hangless.cli.status.outside._stacks import up_to_the_call, users_line
from hangless.diagnosis import _text as text
from hangless.importers._result import Certainty
from hangless.record._verdict import Word


class Kind(Word):
    """What was found. Only the first four name ranks."""

    STOPPED = "stopped"
    ENDED = "ended"
    OUTSIDE = "outside"
    """Some ranks are outside the calls in which the others wait."""
    MINORITY = "minority"
    """Most ranks are in one place, and some are not."""
    MOVING = "moving"
    SAME = "same"
    SPLIT = "split"
    """The ranks are in different places, and nothing says which place is the wrong one."""


@dataclass(frozen=True)
class Finding:
    """What the ranks show, with its certainty."""

    kind: Kind
    certainty: Certainty
    headline: str
    apart: tuple[int, ...] = ()
    doubt: str = ""
    """A sentence on why it is not more certain."""


PROCESSES_CHANGED = Finding(
    Kind.MOVING, Certainty.UNKNOWN, "ranks began or ended while they were read, so look again"
)


def find(job: LocalJob, ranks: list[RankReading]) -> Finding:
    """The finding on these ranks, of which at least one was read or is stopped."""
    if finding := _stopped(job, ranks) or _ended(job, ranks):
        return finding
    finding = _outside(job, ranks) or _moving(job, ranks) or _by_place(job, ranks)
    has_gaps = not job.is_whole or _in(ranks, State.UNREAD)
    if has_gaps and finding.certainty is Certainty.LIKELY:
        return Finding(finding.kind, Certainty.POSSIBLE, finding.headline, finding.apart, finding.doubt)
    return finding


def _in(ranks: list[RankReading], *states: State) -> list[RankReading]:
    return [rank for rank in ranks if rank.state in states]


def _numbers(ranks: list[RankReading]) -> tuple[int, ...]:
    return tuple(rank.number for rank in ranks)


def _subject(job: LocalJob, ranks: list[RankReading], singular: str, plural: str) -> str:
    """As in "rank 2 is" or "ranks 0-1 are"."""
    return f"{job.name(list(_numbers(ranks)))} {singular if len(ranks) == 1 else plural}"


def _where(ranks: list[RankReading]) -> str:
    """As in " at train.py:12 in step", if all these ranks are at one line."""
    lines = {users_line(rank.stack) for rank in ranks}
    return f" at {text.line(lines.pop())}" if len(lines) == 1 and None not in lines else ""


def _while_waiting(job: LocalJob, ranks: list[RankReading]) -> str:
    """As in ", while ranks 0-1 wait in barrier". Empty if no rank waits."""
    waiting = _in(ranks, State.WAITING)
    if not waiting:
        return ""
    calls = {rank.call or "" for rank in waiting}
    call = text.clean(calls.pop(), 60) if len(calls) == 1 else "different calls"
    return f", while {_subject(job, waiting, 'waits', 'wait')} in {call}"


def _stopped(job: LocalJob, ranks: list[RankReading]) -> Finding | None:
    stopped = _in(ranks, State.STOPPED)
    if not stopped:
        return None
    if len(stopped) == len(ranks) and (len(ranks) > 1 or job.is_whole):
        return Finding(Kind.SAME, Certainty.UNKNOWN, "all ranks here are stopped, as after Ctrl-Z")
    headline = f"{_subject(job, stopped, 'is', 'are')} stopped by a signal or a debugger{_where(stopped)}"
    return Finding(Kind.STOPPED, Certainty.LIKELY, headline + _while_waiting(job, ranks), _numbers(stopped))


def _ended(job: LocalJob, ranks: list[RankReading]) -> Finding | None:
    ended = _in(ranks, State.ENDED, State.NO_PYTHON)
    failed = [rank for rank in ended if rank.failure]
    is_missed = bool(failed or _in(ranks, State.WAITING))
    # At the end of a healthy job, some ranks finish before the others.
    if not ended or (_in(ranks, State.MOVING) and not failed):
        return None
    ended = failed or ended
    what = "no Python process" if _in(ended, State.NO_PYTHON) else "ended"
    how = f" ({ended[0].failure})" if len(ended) == 1 and failed else ""
    headline = f"{_subject(job, ended, 'has', 'have')} {what}{how}{_while_waiting(job, ranks)}"
    if is_missed:
        return Finding(Kind.ENDED, Certainty.LIKELY, headline, _numbers(ended))
    doubt = "No rank is seen waiting, so the job may only be starting or finishing."
    return Finding(Kind.ENDED, Certainty.POSSIBLE, headline, _numbers(ended), doubt)


def _outside(job: LocalJob, ranks: list[RankReading]) -> Finding | None:
    """Ranks that are elsewhere while the others wait. A rank that waits is never named in their place."""
    waiting = _in(ranks, State.WAITING)
    outside = _in(ranks, State.STILL, State.MOVING)
    moving = _in(ranks, State.MOVING)
    # Ranks that get on together, as in another group, may be due to come back.
    if not waiting or not outside or len(moving) > len(waiting) or any(rank.communicates for rank in moving):
        return None
    doubt = ""
    if moving:
        doubt = text.sentence(f"{_subject(job, moving, 'is', 'are')} moving, and may only be slow")
    elif any(rank.awake for rank in waiting):
        doubt = "The waiting ranks are not asleep, so they may be making the same call again and again."
    elif len(outside) > len(waiting):
        doubt = "Most ranks are outside the call, so the mistake may be that it was made."
    headline = f"{_subject(job, outside, 'stands', 'stand')} apart{_where(outside)}"
    certainty = Certainty.POSSIBLE if doubt else Certainty.LIKELY
    return Finding(Kind.OUTSIDE, certainty, headline + _while_waiting(job, ranks), _numbers(outside), doubt)


def _moving(job: LocalJob, ranks: list[RankReading]) -> Finding | None:
    moving = _in(ranks, State.MOVING)
    if not moving:
        return None
    if len(moving) == len(ranks):
        return Finding(Kind.MOVING, Certainty.LIKELY, "the job is moving, and no rank stands apart")
    headline = f"{_subject(job, moving, 'is', 'are')} moving{_while_waiting(job, ranks)}, so no rank is named"
    return Finding(Kind.MOVING, Certainty.POSSIBLE, headline)


def _by_place(job: LocalJob, ranks: list[RankReading]) -> Finding:
    """Compares ranks that all wait, or of which none does."""
    read = _in(ranks, State.WAITING, State.STILL)
    places = text.fold((rank.number, up_to_the_call(rank.stack)) for rank in read)
    commonest = max(places.values(), key=len, default=[])
    most = [rank for rank in read if rank.number in commonest]
    rest = [rank for rank in read if rank.number not in commonest]
    may_work = any(rank.awake and rank.state is State.STILL for rank in most)
    doubt = "Ranks ran although their stacks stayed the same, so they may be at work." if may_work else ""
    if not rest:
        headline = f"no rank stands apart: {_subject(job, most, 'is', 'are all')}{_where(most) or ' alike'}"
        return Finding(Kind.SAME, Certainty.UNKNOWN, headline, doubt=doubt)
    if len(most) <= len(rest) or may_work:
        headline = f"the ranks are in {len(places)} places, and their stacks do not show which is wrong"
        return Finding(Kind.SPLIT, Certainty.UNKNOWN, headline, doubt=doubt)
    headline = (
        f"{_subject(job, rest, 'stands', 'stand')} apart{_where(rest)}, "
        f"while {_subject(job, most, 'is', 'are')}{_where(most)}"
    )
    doubt = "It rests only on where most ranks are."
    return Finding(Kind.MINORITY, Certainty.POSSIBLE, headline, _numbers(rest), doubt)

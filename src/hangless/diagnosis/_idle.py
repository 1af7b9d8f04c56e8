"""The words for an idle job: one in which no rank makes a call or moves, so that no call can time out."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable

from hangless.diagnosis import _evidence as evidence
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.record._snapshot import JobSnapshot, RankSnapshot
from hangless.record._verdict import Cause, Verdict

_MAX_PLACES_SHOWN = 4


def idle_warning(job: JobSnapshot, remaining: Collection[int], seconds: float, idle_timeout: float) -> str:
    """The warning at `warn_after`. `remaining` are the ranks whose processes have not ended."""
    if idle_timeout < math.inf:
        outlook = f"It will fail if this lasts {text.seconds(idle_timeout)}, which is its idle_timeout."
    else:
        outlook = "No timeout applies outside a call; set idle_timeout to make such a job fail."
    advice = [
        "The job has not failed, and may only be loading, compiling or waiting for work.",
        outlook,
        "If the pause is expected, wrap it in hangless.grace(). If not, check what the lines above wait for.",
    ]
    return text.compose(_headline(job, remaining, seconds), *merged_stacks(job, remaining), advice)


def idle_verdict(
    job: JobSnapshot, remaining: Collection[int], seconds: float, idle_timeout: float
) -> Verdict:
    """The verdict at `idle_timeout`. It blames the remaining ranks, unless those are all."""
    advice = [
        f"The job has failed, because its idle_timeout is {text.seconds(idle_timeout)}.",
        "Check what the lines above wait for, such as a file system, a server or a library's collective.",
        "If the pause is expected, wrap it in hangless.grace() or raise idle_timeout.",
    ]
    message = text.compose(_headline(job, remaining, seconds), *merged_stacks(job, remaining), advice)
    return Verdict(Cause.ABSENT, tuple(sorted(remaining)) if len(remaining) < job.world_size else (), message)


def _headline(job: JobSnapshot, remaining: Collection[int], seconds: float) -> str:
    duration = text.seconds(seconds)
    ended = set(range(job.world_size)).difference(remaining)
    if not ended:
        return f"no rank has made a call or moved for {duration}"
    return (
        f"{text.ranks(remaining)} {_has(remaining)} not made a call or moved for {duration}, "
        f"and {text.ranks(ended)} {_has(ended)} ended"
    )


def _has(ranks: Collection[int]) -> str:
    return "has" if len(ranks) == 1 else "have"


def merged_stacks(job: JobSnapshot, remaining: Collection[int]) -> list[list[str]]:
    """A paragraph for each set of ranks that are in the same place. The rarest places come first."""
    index = JobIndex(job)
    rows = ((rank, _place(index.rank(rank))) for rank in sorted(remaining))
    alike = sorted(text.fold(rows).values(), key=len)
    blocks = [_describe(index, ranks) for ranks in alike[:_MAX_PLACES_SHOWN]]
    if rest := [rank for ranks in alike[_MAX_PLACES_SHOWN:] for rank in ranks]:
        blocks.append([f"... and {text.ranks(rest)}, elsewhere."])
    return blocks


def _place(rank: RankSnapshot) -> Hashable:
    """Equal for ranks whose main threads are at the same lines. Their other threads seldom all agree."""
    threads = rank.stacks.threads if rank.stacks else ()
    return _state(rank), threads[0].frames if threads else ()


def _state(rank: RankSnapshot) -> str:
    if rank.left:
        at = f" at {text.line(rank.left.site)}" if rank.left.site else ""
        return f"{rank.left.how}{at}, and has not exited"
    return "a thread holds the GIL" if rank.gil_held else "outside any call of hangless"


def _describe(job: JobIndex, ranks: list[int]) -> list[str]:
    """The state and the stacks of the first of these ranks, which stands for all."""
    first = job.rank(ranks[0])
    process = f" (pid {first.pid})" if len(ranks) == 1 else ""
    stacks = evidence.stacks(first) or ["Its stack could not be read. Installing py-spy may help."]
    lines = [text.sentence(f"{text.ranks(ranks)}{process}: {_state(first)}"), *(f"  {s}" for s in stacks)]
    if first.operations and not first.left:
        lines.append(f"Last call of {text.ranks(ranks[:1])}: {evidence.call_at(job, first.operations[-1])}.")
    return lines

"""Sums up what the waiting ranks saw of a fault, by the same rules for every backend."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from hangless.cli.demo._faults import Fault
from hangless.cli.demo._play import CallResult, FaultRun, Reported
from hangless.record._verdict import Cause

# Finds the ranks that an exception's text mentions, as in "Rank 2", "rank=2" or "Ranks 1, 2 and 3".
_RANK_LIST = re.compile(r"\branks?[\s:=#\[]*(\d+(?:(?:,\s*|\s+and\s+)\d+)*)", re.IGNORECASE)


class Score(Struct, frozen=True):
    """How one backend handled one fault. It is part of `bench faults --json`."""

    outcome: Literal["raised", "wrong result", "crashed", "still blocked", "not played"]
    seconds: float | None = None
    """From the fault to the last waiting rank's exception, if all had one."""
    cause: Cause | None = None
    """The cause in the ranks' verdicts, if they all gave the same."""
    named: bool = False
    """Every waiting rank was told the culprit and no other, or that there is none."""
    errors: dict[int, str] = {}
    reason: str | None = None
    """Why the fault was not played."""


def score(fault: Fault, run: FaultRun) -> Score:
    """Reduce the waiting ranks' results to one outcome."""
    if run.not_played:
        return Score("not played", reason=run.not_played)
    errors = {rank: call.error for rank, call in run.results.items() if call.error}
    # The outcome is the worst that any rank met. After these faults, a call that returns is always wrong.
    if len(errors) < len(run.results):
        return Score("wrong result", errors=errors)
    if run.crashed or run.blocked:
        return Score("crashed" if run.crashed else "still blocked", errors=errors)
    uninterrupted = [call for call in run.results.values() if not call.interrupted]
    causes = {call.verdict.cause if call.verdict else None for call in uninterrupted}
    return Score(
        "raised",
        seconds=max(call.at for call in run.results.values()) - run.fault_at,
        cause=causes.pop() if len(causes) == 1 else None,
        named=all(_names_the_culprit(fault, rank, call) for rank, call in run.results.items()),
        errors=errors,
    )


def is_right(fault: Fault, result: Score) -> bool:
    """Whether every waiting rank was told the right culprit and the right cause."""
    return result.named and result.cause is fault.cause


def is_report_right(fault: Fault, reported: Reported) -> bool:
    """Whether a watched job's report gives the right culprit and the right cause."""
    return reported.verdict.culprits == fault.culprits and reported.verdict.cause is fault.cause


def _names_the_culprit(fault: Fault, rank: int, call: CallResult) -> bool:
    """Whether this rank's exception blames exactly the culprits, in its verdict or else in its text."""
    if call.verdict:
        return call.verdict.culprits == fault.culprits
    if rank in fault.culprits:  # It is enough that the others know.
        return True
    lists = _RANK_LIST.findall(call.error or "")
    mentioned = {int(number) for found in lists for number in re.findall(r"\d+", found)} - {rank}
    return bool(mentioned) and mentioned == set(fault.culprits)

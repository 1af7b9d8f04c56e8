"""Sums up what the waiting ranks saw of a fault, by the same rules for every backend."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from hangless.cli.demo._faults import Fault
from hangless.cli.demo._play import CallResult, FaultRun
from hangless.record._verdict import Cause

_RANK_LIST = re.compile(r"\branks?[\s:=#\[]*(\d+(?:(?:,\s*|\s+and\s+)\d+)*)", re.IGNORECASE)


class Score(Struct, frozen=True):
    """Part of `bench faults --json`."""

    outcome: Literal["raised", "wrong result", "crashed", "still blocked", "not played"]
    seconds: float | None = None
    """From the fault to the last waiting rank's exception, if all had one."""
    cause: Cause | None = None
    named: bool = False
    """Every waiting rank was told the culprit and no other, or that there is none."""
    errors: dict[int, str] = {}
    reason: str | None = None


def score(fault: Fault, run: FaultRun) -> Score:
    if run.not_played:
        return Score("not played", reason=run.not_played)
    errors = {rank: seen.error for rank, seen in run.results.items() if seen.error}
    # The worst that any rank met. No result is right after any of these faults.
    if len(errors) < len(run.results):
        return Score("wrong result", errors=errors)
    if run.crashed or run.blocked:
        return Score("crashed" if run.crashed else "still blocked", errors=errors)
    uninterrupted = [seen for seen in run.results.values() if not seen.interrupted]
    causes = {seen.verdict.cause if seen.verdict else None for seen in uninterrupted}
    return Score(
        "raised",
        seconds=max(seen.at for seen in run.results.values()) - run.fault_at,
        cause=causes.pop() if len(causes) == 1 else None,
        named=all(_names_the_culprit(fault, rank, run.results[rank]) for rank in run.results),
        errors=errors,
    )


def is_right(fault: Fault, result: Score) -> bool:
    return result.named and result.cause is fault.cause


def _names_the_culprit(fault: Fault, rank: int, seen: CallResult) -> bool:
    if seen.verdict:
        return seen.verdict.culprits == fault.culprits
    if rank in fault.culprits:  # It is enough that the others know.
        return True
    lists = _RANK_LIST.findall(seen.error or "")
    mentioned = {int(number) for found in lists for number in re.findall(r"\d+", found)} - {rank}
    return bool(mentioned) and mentioned == set(fault.culprits)

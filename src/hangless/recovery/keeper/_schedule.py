"""What the ranks report of a round, and the step at which the next snapshot is due. It does no I/O.

Every keeper feeds its `Schedule` the same reports, and so gives its ranks the same step.
"""

from __future__ import annotations

import math

from msgspec import Struct

from hangless.recovery._messages import Taken

BUDGET = 0.015
"""The share of a loop's time that automatic snapshots take. The keeper and cold caches add a little."""
_MIN_STEP_TIME = 1e-6
_MAX_LEAD_TIME = 10.0
# A snapshot is overdue after this multiple of the time that its steps should have taken, and this margin.
_OVERDUE_FACTOR = 3
_OVERDUE_MARGIN = 1.0


class RoundReport(Struct, frozen=True):
    """What some ranks did in one round."""

    step: int
    """The latest step at which one of them took its snapshot."""
    is_over: bool
    is_whole: bool
    """All of them took a valid snapshot at that step."""
    is_last: bool
    """The loops of all of them have ended."""
    cost: float
    step_time: float
    current_step: int = 0
    """The latest step that one of them has begun since."""
    wants_saving: bool = False
    wants_stop: bool = False


def report_of(taken: Taken) -> RoundReport:
    return RoundReport(taken.step, taken.is_over, taken.size > 0, taken.is_last, taken.cost, taken.step_time)


def merge(reports: list[RoundReport]) -> RoundReport:
    is_same_moment = len({(report.step, report.is_over) for report in reports}) == 1
    return RoundReport(
        step=max(report.step for report in reports),
        is_over=reports[0].is_over,
        is_whole=is_same_moment and all(report.is_whole for report in reports),
        is_last=all(report.is_last for report in reports),
        cost=max(report.cost for report in reports),
        step_time=min(report.step_time for report in reports),
        current_step=max(report.current_step for report in reports),
        wants_saving=any(report.wants_saving for report in reports),
        wants_stop=any(report.wants_stop for report in reports),
    )


class Schedule:
    """Chooses the step of each round."""

    def __init__(self, latency: float) -> None:
        """`latency` is the usual time from a report until all ranks have the next plan."""
        self._latency = latency
        self._lead_time = latency

    def next_step(self, report: RoundReport, every: int | None) -> int:
        if every:  # The ranks wait for the plan, so none can be past this step.
            return report.step + 1
        # A rank that gets the plan late takes its snapshot at a later step than the others, in vain. So the
        # step lies ahead of all ranks, and further ahead after each round that was lost.
        step_time = max(report.step_time, _MIN_STEP_TIME)
        if report.is_whole:
            self._lead_time = max(self._latency, self._lead_time * 0.9)
        else:
            self._lead_time = min(max(self._lead_time, step_time / 2) * 2, _MAX_LEAD_TIME)
        ahead = report.current_step + 1 + int(self._lead_time / step_time)
        return max(ahead, report.step + math.ceil(report.cost / (BUDGET * step_time)), report.step + 1)


def overdue_after(report: RoundReport, step: int, every: int | None) -> float:
    """The `Plan.overdue_after` for a snapshot at this step.

    Without it, a plan that was made during quick steps, as while a buffer fills, could lie hours ahead.
    """
    return math.inf if every else _OVERDUE_FACTOR * (step - report.step) * report.step_time + _OVERDUE_MARGIN

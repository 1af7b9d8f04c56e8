"""Adds up the time that a rank has spent in `hangless.grace` sections, and shortens a long list of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hangless.record._snapshot import Grace

_MAX_SPAN_PER_AGE = 0.25
"""Merged graces span at most this share of the time since the last of them ended.

A wait that began among them gets credit for some that came before it. This keeps the excess below a quarter
of the wait, while the number of graces grows only with the logarithm of the job's age.
"""
_MERGED_REASON = "several sections together"


def time_in_graces(graces: Iterable[Grace], since: float) -> float:
    """The time after `since` that was spent in graces that have ended. Nested ones count once."""
    total = 0.0
    covered = since  # Time before this has been counted.
    for grace in sorted(graces, key=lambda grace: grace.began_at):
        if grace.ended_at is not None:
            start = max(grace.began_at, covered)
            time = max(0.0, min(grace.seconds, grace.ended_at - start))
            total += time
            covered = max(covered, start + time)
    return total


def merge_older(ended: Mapping[int, Grace], unchanged: int) -> dict[int, Grace]:
    """Graces that have ended, by index, with neighbours merged. The newest `unchanged` stay as they are.

    They are not dropped, since a long wait is extended by the time in all of them.
    """
    now = max(map(_end, ended.values()), default=0.0)
    by_start = sorted(ended.items(), key=lambda item: item[1].began_at)
    split = max(0, len(by_start) - unchanged)
    runs: dict[int, list[Grace]] = {}
    run: list[Grace] = []
    run_end = 0.0
    for index, grace in by_start[:split]:
        run_end = max(run_end, _end(grace))
        # One that lies within the run adds nothing to its span, however long that is.
        is_nested = bool(run) and _end(grace) <= _end(run[0])
        if not run or (run_end - run[0].began_at > (now - run_end) * _MAX_SPAN_PER_AGE and not is_nested):
            run = runs[index] = []
            run_end = _end(grace)
        run.append(grace)
    return {index: _merged(run) for index, run in runs.items()} | dict(by_start[split:])


def _end(grace: Grace) -> float:
    return grace.ended_at or grace.began_at


def _merged(run: list[Grace]) -> Grace:
    if len(run) == 1:
        return run[0]
    began_at = run[0].began_at
    return Grace(time_in_graces(run, began_at), _MERGED_REASON, began_at, max(map(_end, run)))

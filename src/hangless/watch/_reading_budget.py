"""Keeps the readings rare in a job whose calls often wait, as for a straggler."""

from __future__ import annotations

# The share of the time that readings may take in the long run, and how many may come before that applies.
_MAX_SHARE = 0.001
_FREE_READINGS = 8
# More debt than this is forgotten, so that a job that no longer waits soon gets quick verdicts again.
_MAX_DOUBLINGS = 6


class ReadingBudget:
    """Each reading beyond the budget doubles the time for which a call must stand still before the next.

    So that time settles just above the job's usual wait.
    """

    def __init__(self) -> None:
        self._debt = 0.0
        """In readings."""

    def spend(self) -> None:
        self._debt = min(self._debt + 1, _FREE_READINGS + _MAX_DOUBLINGS)

    def earn(self, elapsed: float, reading_cost: float) -> None:
        if reading_cost:
            self._debt = max(0.0, self._debt - elapsed * _MAX_SHARE / reading_cost)

    @property
    def factor(self) -> float:
        """By which to multiply the time that a call must stand still."""
        return float(2 ** max(0.0, self._debt - _FREE_READINGS))

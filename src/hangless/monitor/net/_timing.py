"""The times by which monitors talk to each other. All follow from `unreachable_after`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_RANKS_PER_SECOND = 16384  # A hub sends no beat while it diagnoses.
_LONGEST_STAY, _STAY_WITHOUT_LIMIT = 60.0, 15.0


class Timing:
    def __init__(
        self, unreachable_after: float, world_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.limit = unreachable_after
        self.beat = max(min(unreachable_after / 10, 1.0), 0.05, world_size / _RANKS_PER_SECOND)
        self.lapse = 3 * self.beat
        """What was not renewed for this long no longer holds."""
        self.stay = _STAY_WITHOUT_LIMIT if math.isinf(self.limit) else min(self.limit, _LONGEST_STAY)
        """How long a monitor whose ranks are over waits for a silent host."""
        self.clock = clock
        self._read_at, self._running = clock(), 0.0

    def now(self) -> float:
        """Seconds that this monitor has run. It wakes twice a beat, so a longer gap is a suspension."""
        before, self._read_at = self._read_at, self.clock()
        self._running += min(self._read_at - before, 1.5 * self.beat)
        return self._running

    def claim_after(self, position: int) -> float:
        """Later hosts wait longer, so that the loss of a hub is followed by one claim, and not by all."""
        return self.lapse + 0.1 * math.log2(position + 1) + 0.002 * position if position else -math.inf

"""The intervals and timeouts between monitors. All are derived from the option `unreachable_after`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

# Within these limits, a host must miss ten heartbeats to become unreachable.
_MIN_HEARTBEAT_INTERVAL = 0.05
_MAX_HEARTBEAT_INTERVAL = 1.0
# A coordinator sends no heartbeat while it diagnoses, so the interval is stretched for a very large job.
_RANKS_PER_SECOND = 16384
# A monitor must not outlive its job for long, however large `unreachable_after` is, or if it is off.
_MAX_EXIT_TIMEOUT = 60.0
_DEFAULT_EXIT_TIMEOUT = 15.0


class Timing:
    """A monitor's durations, and its two clocks.

    `clock()` is the host's monotonic clock, which snapshots and messages use. `now()` stands nearly still
    while the monitor is suspended. Timeouts use that, so that resuming a job makes no host look silent.
    """

    def __init__(
        self, unreachable_after: float, world_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.unreachable_after = unreachable_after
        self.heartbeat_interval = max(
            min(unreachable_after / 10, _MAX_HEARTBEAT_INTERVAL),
            _MIN_HEARTBEAT_INTERVAL,
            world_size / _RANKS_PER_SECOND,
        )
        self.late_after = 1.5 * self.heartbeat_interval
        """A host that has been silent for this long has missed a heartbeat."""
        self.expiry_timeout = 3 * self.heartbeat_interval
        """A coordinator's claim, a shrink request or a connection expires if not renewed for this long."""
        self.exit_timeout = (
            _DEFAULT_EXIT_TIMEOUT
            if math.isinf(unreachable_after)
            else min(unreachable_after, _MAX_EXIT_TIMEOUT)
        )
        """How long a monitor whose ranks have ended waits for a silent host before it exits."""
        self.clock = clock
        self._read_at = clock()
        self._running_time = 0.0

    def now(self) -> float:
        """The seconds for which this monitor has run.

        It wakes twice in each heartbeat interval, so a much longer gap between two calls is a suspension.
        """
        before, self._read_at = self._read_at, self.clock()
        self._running_time += min(self._read_at - before, self.late_after)
        return self._running_time

    def election_delay(self, position: int) -> float:
        """How long the host at this position must hear no coordinator before it becomes one.

        The first host does not wait. Later hosts wait longer than earlier ones, so that a lost
        coordinator is replaced by one host, and not by all at once.
        """
        if position == 0:
            return -math.inf
        return self.expiry_timeout + 0.1 * math.log2(position + 1) + 0.002 * position

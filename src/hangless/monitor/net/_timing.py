"""The intervals and timeouts between monitors. Most are derived from the option `unreachable_after`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

REPLY_TIMEOUT = 0.5
"""How long a caller waits for a host's answer before it goes on without it."""

# Within these limits, a host must miss ten heartbeats to become unreachable.
_MIN_HEARTBEAT_INTERVAL = 0.05
_MAX_HEARTBEAT_INTERVAL = 1.0
# A coordinator sends no heartbeat while it diagnoses, so the interval is stretched for a very large job.
_RANKS_PER_SECOND = 16384
# A monitor must not outlive its job for long, however large `unreachable_after` is, or if it is off.
_MAX_EXIT_TIMEOUT = 60.0
_DEFAULT_EXIT_TIMEOUT = 15.0
# Within these limits, a monitor is replaced after a quarter of `unreachable_after` without progress.
_MIN_STUCK_TIMEOUT = 0.5
_MAX_STUCK_TIMEOUT = 4.0
# Added for each rank of a job on several hosts, whose coordinator diagnoses all in one step.
_STUCK_TIMEOUT_PER_RANK = 5e-4
# Ample for a new monitor to start, and to be in contact with the others again.
_RESTART_TIME = 4.0


def stuck_timeout(unreachable_after: float = math.inf, world_size: int = 0) -> float:
    """How long a monitor may make no progress before a rank ends it. The defaults are for one host."""
    timeout = min(max(unreachable_after / 4, _MIN_STUCK_TIMEOUT), _MAX_STUCK_TIMEOUT)
    return timeout + _STUCK_TIMEOUT_PER_RANK * world_size


def replacement_time(unreachable_after: float, world_size: int) -> float:
    """How long after a monitor falls silent its replacement answers, at the latest."""
    return stuck_timeout(unreachable_after, world_size) + _RESTART_TIME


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
        self.replacement_time = replacement_time(unreachable_after, world_size)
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

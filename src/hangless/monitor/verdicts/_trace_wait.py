"""Holds a new verdict back for a moment, until the ranks that wait for it have written their traces."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from hangless.diagnosis._finding import Finding
from hangless.record._snapshot import JobSnapshot, RankSnapshot, State

# After this, the verdict goes out without the missing traces. A watchdog needs a millisecond or so, but on a
# busy host it may first wait for a processor, and a verdict's text should not depend on that.
_TRACE_TIMEOUT = 1.0
# A larger job takes so long to read again that its verdicts use the traces that there are.
_MAX_RANKS = 1024


class TraceWait:
    """Asks for the traces that verdicts lack, and remembers since when."""

    def __init__(self, request: Callable[[Sequence[int]], None]) -> None:
        self._request = request
        self._asked_at: dict[str, float] = {}
        """By the key of each group that is about to fail."""
        self._last_asked_at = -math.inf

    @property
    def is_waiting(self) -> bool:
        """Whether a verdict may be held back, so that the diagnosis must be repeated even without news."""
        return time.monotonic() < self._last_asked_at + _TRACE_TIMEOUT

    def is_over(self, job: JobSnapshot, finding: Finding) -> bool:
        """Whether the finding has its traces, or has had its time to. It asks for them if not."""
        now = time.monotonic()
        asked_at = min((self._asked_at.get(key, now) for key in finding.groups), default=now)
        if finding.blameless or job.world_size > _MAX_RANKS or now > asked_at + _TRACE_TIMEOUT:
            return True
        waiting = set(finding.waiting)
        missing = [rank.rank for rank in job.ranks if rank.rank in waiting and _lacks_trace(rank)]
        if missing:
            self._asked_at.update(dict.fromkeys(finding.groups, asked_at))
            self._request(missing)
            self._last_asked_at = now
        return not missing


def _lacks_trace(rank: RankSnapshot) -> bool:
    """Whether the rank has pending calls without a trace, and a watchdog that can write one."""
    pending = [call for call in rank.operations if call.state is State.PENDING]
    can_answer = not (rank.death or rank.left or rank.stopped or rank.gil_held or rank.silence)
    lacks_stack = bool(pending) and not any(call.stack for call in pending)
    return can_answer and (lacks_stack or any(call.line_on_request for call in pending))

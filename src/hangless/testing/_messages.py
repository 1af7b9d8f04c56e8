"""What a pool and its ranks say to each other.

The pool sends every rank the same request and waits for a `Result` from each: that is one *step*. Each rank
also has a control thread, which takes `Control` words and answers even while the main thread is stuck.
"""

from __future__ import annotations

import signal
import traceback
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, Literal

DUMP_SIGNAL = signal.SIGRTMIN + 5  # Tests are free to use SIGUSR1 and SIGUSR2.
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6

Kind = Literal["passed", "skipped", "xfailed", "failed"]


@dataclass(frozen=True)
class Probe:
    """Pass a barrier. If all ranks do, they have issued equally many collectives and none is pending."""

    timeout: float


@dataclass(frozen=True)
class Stop:
    clean: bool


class Control(Enum):
    STACK = auto()
    ABORT = auto()


class GroupHealth(IntEnum):
    """What a test left of the rank's groups, from best to worst."""

    UNTOUCHED = auto()
    CHANGED = auto()  # Not fit for another test, but fit to be destroyed.
    BROKEN = auto()


@dataclass(frozen=True)
class PlantedFault:
    """A planted fault. It is equal on all ranks that planted it."""

    fault: str
    rank: int
    operation: int
    group_label: str
    group_key: str


@dataclass(frozen=True)
class FaultFired:
    """Sent just before a planted fault happens."""

    plant: PlantedFault
    is_fatal: bool
    delay: float  # The seconds that the peers may have to wait for their verdict.


@dataclass
class Result:
    kind: Kind = "passed"
    summary: str = ""  # One line; for a skip, the reason.
    text: str = ""
    verdict: str = ""  # Set if the rank raised `CollectiveError`.
    health: GroupHealth = GroupHealth.UNTOUCHED
    details: Any = None  # The test framework's own.
    plants: tuple[PlantedFault, ...] = ()  # Those that should have fired by now, on whichever rank.


@dataclass(frozen=True)
class EarlyResult:
    """Says at once that the step will not pass, and stands in for its result if that never comes."""

    result: Result
    may_hang: bool  # More of the user's code runs before the result is sent.


@dataclass(frozen=True)
class Stack:
    location: str  # The user's innermost line.
    text: str
    in_collective: bool = False  # On a group that gives verdicts.


@dataclass
class RankStatus:
    """All that the pool learnt about one rank in one step."""

    rank: int
    result: Result | None = None
    early_result: EarlyResult | None = None
    exit_code: int | None = None
    stack: Stack | None = None
    output: str = ""
    trouble_time: float | None = None
    lost_to: PlantedFault | None = None

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.exit_code is not None

    @property
    def best_result(self) -> Result | None:
        return self.result or (self.early_result.result if self.early_result else None)


@dataclass
class Step:
    all_statuses: list[RankStatus] = field(default_factory=list)
    timeout: float | None = None  # Set if the step ran out of time.
    unfired: list[PlantedFault] = field(default_factory=list)

    @property
    def statuses(self) -> list[RankStatus]:
        """Those that count: a rank that was lost to a planted fault has no say."""
        return [status for status in self.all_statuses if status.lost_to is None]

    def all_are(self, *kinds: Kind) -> bool:
        statuses = self.statuses
        results = [status.result for status in statuses if status.exit_code is None]
        complete = self.timeout is None and len(results) == len(statuses) > 0
        return complete and all(result and result.kind in kinds for result in results)


def summarize(error: BaseException) -> str:
    first_line = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    return first_line if len(first_line) <= 200 else first_line[:197] + "..."


def failure_result(error: BaseException) -> Result:
    is_verdict = type(error).__name__ == "CollectiveError" and hasattr(error, "verdict")
    text = "".join(traceback.format_exception(error))
    return Result("failed", summarize(error), text, verdict=str(error) if is_verdict else "")

"""The messages between a pool and its ranks, and the pool's record of them.

The pool sends every rank the same request and waits for a `Result` from each: that is one *step*. Each rank
also has a control thread, which takes commands and answers even while the main thread is stuck. A
rank has *trouble* when it reports anything but a pass, or when its process ends.
"""

from __future__ import annotations

import signal
import traceback
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from hangless.record._snapshot import RankSnapshot
    from hangless.record._verdict import Verdict

# Makes faulthandler write a rank's stack. Both signals are real-time ones, so that tests are free to use
# SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMIN + 5
INTERRUPT_SIGNAL = signal.SIGRTMIN + 6  # Raises KeyboardInterrupt in a rank whose test is being aborted.

Kind = Literal["passed", "skipped", "xfailed", "failed"]


@dataclass(frozen=True)
class Probe:
    """A request to pass a barrier, which shows whether the ranks can be reused.

    If all ranks pass it, they have issued equally many collectives and none is pending.
    """

    timeout: float


@dataclass(frozen=True)
class Stop:
    """A request to tear down the fixtures and exit."""

    clean: bool  # Whether the groups are sound, so that destroying them will not hang.


class Control(Enum):
    """A command for a rank's control thread."""

    STACK = auto()  # Reply with a `Stack`.
    ABORT = auto()  # Abort the groups and interrupt the test.


@dataclass(frozen=True)
class Describe:
    """A command for a rank's control thread, to reply with a `Description`."""

    number: int
    has_finished: bool  # Whether the rank has finished the step.


@dataclass(frozen=True)
class JobState:
    """A rank's snapshot in one of its hangless jobs."""

    job: str
    world_size: int
    snapshot: RankSnapshot


@dataclass(frozen=True)
class Description:
    """The reply to the `Describe` of this number. It may come late, in another step."""

    number: int
    states: list[JobState]


@dataclass(frozen=True)
class FailGroups:
    """A command for a rank's control thread, to fail these groups of one job."""

    job: str
    keys: frozenset[str]
    verdict: Verdict


class GroupHealth(IntEnum):
    """What a test left of the rank's groups and launcher variables, from best to worst."""

    UNTOUCHED = auto()
    CHANGED = auto()  # Not fit for another test, but fit to be destroyed.
    BROKEN = auto()


@dataclass(frozen=True)
class PlantedFault:
    """What one call of `plant` asked for. It compares equal on all ranks that made that call."""

    fault: str
    rank: int
    operation: int
    group_label: str
    group_key: str


@dataclass(frozen=True)
class FaultFired:
    """A rank's notice that a planted fault is about to happen to it."""

    plant: PlantedFault
    is_fatal: bool
    delay: float  # The seconds that the peers may have to wait for their verdict.


@dataclass
class Result:
    """How one step ended on one rank."""

    kind: Kind = "passed"
    summary: str = ""  # One line; for a skip, the reason.
    text: str = ""
    verdict: str = ""  # Set if the rank raised `CollectiveError`.
    health: GroupHealth = GroupHealth.UNTOUCHED
    details: Any = None  # Whatever else the test framework's side in the caller needs.
    plants: tuple[PlantedFault, ...] = ()  # Those that should have fired by now, on whichever rank.


@dataclass(frozen=True)
class EarlyResult:
    """A rank's notice that the step will not pass, sent as soon as the test raises.

    It is used in place of the `Result` if that never comes.
    """

    result: Result
    may_hang: bool  # More of the user's code runs before the result is sent.


@dataclass(frozen=True)
class Stack:
    """Where a rank is that has not finished its step."""

    location: str  # The user's innermost line.
    text: str
    # Whether it has a call pending on a hangless group, which will get a verdict.
    in_collective: bool = False


@dataclass
class RankStatus:
    """All that the pool learnt about one rank in one step."""

    rank: int
    result: Result | None = None
    early_result: EarlyResult | None = None
    exit_code: int | None = None
    stack: Stack | None = None
    states: list[JobState] | None = None  # From its reply to the latest `Describe`.
    output: str = ""
    trouble_time: float | None = None  # When the pool first heard of trouble, on the monotonic clock.
    lost_to: PlantedFault | None = None  # The planted fault that has killed or frozen this rank.

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.exit_code is not None

    @property
    def best_result(self) -> Result | None:
        return self.result or (self.early_result.result if self.early_result else None)


@dataclass
class Step:
    """What happened on all ranks in one step."""

    all_statuses: list[RankStatus] = field(default_factory=list)
    timeout: float | None = None  # Set if the step ran out of time.
    unfired: list[PlantedFault] = field(default_factory=list)

    @property
    def statuses(self) -> list[RankStatus]:
        """The ranks that decide the outcome: all but those that were lost to a planted fault."""
        return [status for status in self.all_statuses if status.lost_to is None]

    def all_are(self, *kinds: Kind) -> bool:
        """Whether the step ended in time, on at least one rank, with one of these results on each."""
        statuses = self.statuses
        results = [status.result for status in statuses if status.exit_code is None]
        complete = self.timeout is None and len(results) == len(statuses) > 0
        return complete and all(result and result.kind in kinds for result in results)


def summarize(error: BaseException) -> str:
    """The error's type and message, on one short line."""
    first_line = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    return first_line if len(first_line) <= 200 else first_line[:197] + "..."


def failure_result(error: BaseException) -> Result:
    """The `Result` of a step that raised `error`."""
    # Known by its name, since importing the class would import torch.
    is_verdict = type(error).__name__ == "CollectiveError" and hasattr(error, "verdict")
    text = "".join(traceback.format_exception(error))
    return Result("failed", summarize(error), text, verdict=str(error) if is_verdict else "")

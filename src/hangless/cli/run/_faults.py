"""The faults of a job that uses `steps`: whether one is a bug that has come back, and what each has cost."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from hangless.cli.run._attempt import Attempt
from hangless.diagnosis import _text as text
from hangless.record._snapshot import Failure
from hangless.record._verdict import Cause, Verdict
from hangless.recovery._messages import Position

# With these causes the ranks' own calls are at fault, and the same code would make the same calls again.
_REPEATABLE_CAUSES = (Cause.MISMATCH, Cause.DEADLOCK)


@dataclass
class Fault:
    """One failed attempt."""

    verdict: Verdict
    hosts: list[str]
    """Those of the culprits."""
    position: Position | None
    """Where the loop was. None if it had not begun."""
    began_at: float
    """When the work began that it spoiled."""
    error: str
    """Describes an error that the program itself has made. It is empty for any other fault."""
    resumed_from: int | None = None
    seconds: float | None = None
    """From `began_at` until the job was back at that point, or had its next fault."""

    @property
    def place(self) -> str:
        if self.position is None:
            return "before the loop"
        return "after the loop" if self.position.has_ended else f"in step {self.position.step}"

    def __str__(self) -> str:
        culprits = self.verdict.culprits
        who = text.ranks(culprits) if culprits else "no single rank"
        where = f" on {', '.join(self.hosts)}" if self.hosts else ""
        return f"{self.place}: {who}{where} ({self.verdict.cause}); {self._cost()}"

    def _cost(self) -> str:
        if self.seconds is None:
            return "the job ended there"
        steps = 0
        if self.position and self.resumed_from is not None:
            begun = self.position.step + (0 if self.position.has_ended else 1)
            steps = max(begun - self.resumed_from, 0)
        return f"cost {self.seconds:.2f} s and {text.plural(steps, 'step')}"


def _describe(failure: Failure) -> str:
    """An exception, without what differs between two runs into it: addresses, and figures that follow."""
    sentence = re.split(r"\n|\. ", failure.text, maxsplit=1)[0]
    where = f" at {text.line(failure.frames[-1])}" if failure.frames else ""
    return f"{failure.type}: {re.sub('0x[0-9a-f]+', '0x...', sentence)}{where}"


def error_behind(verdict: Verdict, attempt: Attempt) -> str:
    """The `Fault.error` for a verdict. An exception is known only on the host of the rank that raised it."""
    if verdict.cause in _REPEATABLE_CAUSES:
        return f"a {verdict.cause}" + (f" of {text.ranks(verdict.culprits)}" if verdict.culprits else "")
    if verdict.cause is not Cause.RAISED:
        return ""
    failure = next(filter(None, map(attempt.exception_of, verdict.culprits)), None)
    return _describe(failure) if failure else ""


class FaultLog:
    """The faults that this launcher has seen, oldest first."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []

    def add(
        self, verdict: Verdict, error: str, positions: Mapping[int, Position], host_of: Mapping[int, str]
    ) -> Fault:
        """`positions` has this host's ranks."""
        own = [positions[rank] for rank in verdict.culprits if rank in positions]
        position = min(own or positions.values(), default=None)
        began_at = position.began_at if position and not position.has_ended else time.monotonic()
        for earlier in self.faults:
            if earlier.seconds is None:
                earlier.seconds = began_at - earlier.began_at
        hosts = list(dict.fromkeys(host_of[rank] for rank in verdict.culprits if rank in host_of))
        self.faults.append(Fault(verdict, hosts, position, began_at, error))
        return self.faults[-1]

    def is_repeat(self, fault: Fault) -> bool:
        """Whether the program has made this error at this step before.

        Outside the loop there is no step, and nothing to show that the job was at the same point.
        """
        same = [each for each in self.faults if (each.error, each.place) == (fault.error, fault.place)]
        is_in_loop = fault.position is not None and not fault.position.has_ended
        return bool(fault.error) and is_in_loop and len(same) > 1

    @property
    def is_catching_up(self) -> bool:
        return bool(self.faults) and self.faults[-1].seconds is None

    def note_progress(self, start_step: int, slowest: Position) -> None:
        """Takes the step at which the current attempt began, and where its slowest rank is now."""
        for fault in self.faults:
            if fault.resumed_from is None:
                fault.resumed_from = start_step
        last = self.faults[-1]
        if last.position is None or slowest.step >= last.position.step or slowest.has_ended:
            last.seconds = slowest.began_at - last.began_at

    def lines(self) -> list[str]:
        return [
            f"the job had {text.plural(len(self.faults), 'fault')}",
            *(f"  {each}" for each in self.faults),
        ]

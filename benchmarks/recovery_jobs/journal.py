"""The files through which a job learns its plan, and tells the benchmark what happened and when."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

RANKS = 2
VICTIM = 1
# Between two faults, and after the last one.
STEPS_APART = 50


@dataclass(frozen=True)
class Plan:
    """The faults that a job suffers, in order. Each is "kill" or "raise"."""

    faults: list[str]
    first_fault_step: int
    is_tuned: bool = False

    @property
    def total_steps(self) -> int:
        return self.first_fault_step + STEPS_APART * len(self.faults)

    def save(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / "plan.json").read_text()))


@dataclass(frozen=True)
class Event:
    """A fault, the end of a step, or the end of a rank's training."""

    kind: str  # "kill", "raise", "step" or "end"
    rank: int
    step: int
    time: float  # On the monotonic clock, which all processes share.
    contributors: int = RANKS  # How many ranks' gradients went into the step.
    weights: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind in ("kill", "raise")


class Journal:
    """The events of one job. All of its processes append to the same file, with one write for each event."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "events.jsonl"

    def add(self, kind: str, rank: int, step: int, **details: object) -> None:
        line = json.dumps({"kind": kind, "rank": rank, "step": step, "time": time.monotonic(), **details})
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(file, f"{line}\n".encode())
        os.close(file)

    def events(self) -> list[Event]:
        return [Event(**json.loads(line)) for line in self._lines()]

    def faults(self) -> list[Event]:
        """The faults so far. A restarted rank asks for them, so the many steps are not parsed."""
        others = [Event(**json.loads(line)) for line in self._lines() if '"kind": "step"' not in line]
        return [event for event in others if event.is_fault]

    def _lines(self) -> list[str]:
        """The complete lines. Another process may be in the middle of a further one."""
        return self._path.read_text().split("\n")[:-1] if self._path.exists() else []

"""What the lines of a job's logs say about each rank. Lines repeat, so only what is new is kept."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from hangless.diagnosis._text import signal_name
from hangless.importers import _calls as calls
from hangless.importers.logs._scan import Line, Tag, global_rank, scan, tag_of, time_of
from hangless.record._snapshot import Frame
from hangless.record._verdict import Cause

_RESTART = 300.0  # A rank that timed out is dead by then, so a later timeout belongs to a new attempt.
_MOST_FACTS = 8  # Of one sort, on one rank.
_FAILED_WORK = re.compile(r"(?:work|sequence id): (\d{1,18})(?:,\s+last|\s+PG\s+status:\s+last)\s+$")
_SIGNALLER = re.compile(r"timeout\s+from\s+rank\s+(\d{1,6})")
_UNCAUGHT = re.compile(r"\[rank\d+\]: ?([\w.]{0,100})$")
_EXITED_RANK = re.compile(r"\brank\s+: (\d{1,6}) \(local_rank: \d+\)[^\n]*\n[^\n]*$")
_VICTIMS = re.compile(
    r"Dist(?:Backend|Network|Store)Error|CollectiveError|SignalException|ChildFailedError|"
    r"NCCL (?:comm|error|Error)|WorkNCCL|[Gg]loo|by peer|Timed out waiting"
)
# The watchdog aborts its own process, and a launcher ends the others.
_AFTERMATH = (0, -signal.SIGABRT, -signal.SIGTERM, -signal.SIGINT)


@dataclass(frozen=True)
class Timeout:
    """A call that failed. Gloo's lines tell no more than that."""

    seq: int | None = None
    op: str = ""
    inputs: int | None = None
    outputs: int | None = None
    timeout: float = 0.0
    waited: float = 0.0
    tag: Tag | None = None


@dataclass(frozen=True)
class Status:
    tag: Tag
    issued: int
    completed: int
    failed: int | None


@dataclass
class RankFacts:
    time: float | None = None
    timeouts: list[Timeout] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()
    mishap: tuple[Cause, str] | None = None
    """What befell the rank itself, as in "rank 2 {what}"."""


class LogFacts:
    def __init__(self) -> None:
        self.ranks: dict[int, RankFacts] = {}
        self.named: set[int] = set()
        """All ranks that any line shows to exist."""
        self.stated_size = 0
        self.unsure: set[int] = set()
        """Ranks known only by their place in a group that may not be the default one."""
        self.ownerless = 0
        self.restarted_at: float | None = None

    def read(self, pieces: Iterable[str], owner: int | None = None) -> bool:
        """Returns whether it holds any failure. `owner` is the rank that the file is named after."""
        useful = False
        for line in scan(pieces, self.named):
            if "size" in line.found.re.groupindex:
                if (size := line.number("size") or 0) <= calls.MOST_RANKS:
                    self.stated_size = max(self.stated_size, size)
            elif line.kind in ("error", "exception", "exit"):
                useful |= self._end(line)
            else:
                useful |= self._failure(line, owner)
        return useful

    def _of(self, rank: int) -> RankFacts:
        return self.ranks.setdefault(rank, RankFacts()) if rank < calls.MOST_RANKS else RankFacts()

    def _end(self, line: Line) -> bool:
        if line.kind == "exit":
            found, status = _EXITED_RANK.search(line.before), line.number("status") or 0
            if not found or status in _AFTERMATH:
                return False
            facts = self._of(int(found[1]))
            how = f"was killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
            facts.mishap = facts.mishap or (Cause.DIED, how)
            return True
        found = _UNCAUGHT.search(prefix := line.prefix)
        rank = global_rank(prefix)
        if not found or rank is None:
            return False
        exception = found[1] + line.found[0].partition("[rank")[0].rstrip()
        facts = self._of(rank)
        if not _VICTIMS.search(exception):
            facts.mishap = Cause.RAISED, f"raised {exception}"
        elif not facts.timeouts:
            facts.timeouts.append(Timeout())
        return True

    def _failure(self, line: Line, owner: int | None) -> bool:
        prefix = line.prefix
        if line.kind == "gloo broken" and "gloo" not in prefix.lower():
            return False
        rank, tag = global_rank(prefix), tag_of(prefix)
        if rank is None and tag and (tag.group == "0" or owner is None):
            rank = tag.place
            if tag.group != "0":
                self.unsure.add(rank)
        if (rank := owner if rank is None else rank) is None:
            self.ownerless += line.kind != "stack"
            return line.kind != "stack"
        facts = self._current(rank, time_of(prefix))
        if line.kind == "stack":
            frames = reversed(line.frames()[: calls.DEEPEST_STACK])
            facts.frames = facts.frames or tuple(calls.make_frame(*frame) for frame in frames)
        elif line.kind == "stuck":
            facts.mishap = facts.mishap or (Cause.FROZEN, "had its NCCL watchdog stuck")
        elif line.kind == "status":
            self._status(line, facts, tag or Tag(None, "", rank), prefix)
        elif line.kind == "timeout":
            seconds = (max(0, line.number(name) or 0) / 1e3 for name in ("timeout", "waited"))
            sizes = line.number("inputs"), line.number("outputs")
            _add(
                facts,
                Timeout(line.number("seq"), line.found["op"], *sizes, next(seconds), next(seconds), tag),
            )
        else:
            _add(facts, Timeout())
        return True

    def _current(self, rank: int, time: float | None) -> RankFacts:
        """The rank's facts in the latest attempt. Those of an earlier one are thrown away."""
        facts = self._of(rank)
        if time is not None and facts.time is not None and abs(time - facts.time) > _RESTART:
            if time < facts.time:
                self.restarted_at = max(self.restarted_at or 0.0, facts.time)
                return RankFacts()
            if facts.timeouts:
                self.restarted_at = max(self.restarted_at or 0.0, time)
                facts = self.ranks[rank] = RankFacts()
        facts.time = facts.time if time is None else time
        return facts

    def _status(self, line: Line, facts: RankFacts, tag: Tag, prefix: str) -> None:
        self.named.update(map(int, _SIGNALLER.findall(prefix)))
        failed = _FAILED_WORK.search(prefix)
        issued, completed = (max(0, line.number(name) or 0) for name in ("issued", "completed"))
        known = facts.statuses.get(tag.group or "")
        if len(facts.statuses) < _MOST_FACTS and not (known and known.failed is not None):
            facts.statuses[tag.group or ""] = Status(
                tag, issued, completed, int(failed[1]) if failed else None
            )

    def latest_attempt(self) -> dict[int, RankFacts]:
        since = (self.restarted_at or 0.0) - _RESTART
        return {
            rank: own for rank, own in sorted(self.ranks.items()) if own.time is None or own.time >= since
        }


def _add(facts: RankFacts, timeout: Timeout) -> None:
    if timeout.op:
        facts.timeouts = [known for known in facts.timeouts if known.op]
    elif facts.timeouts:
        return
    if not any((known.seq, known.op) == (timeout.seq, timeout.op) for known in facts.timeouts):
        facts.timeouts = sorted([*facts.timeouts, timeout], key=lambda known: known.seq or 0)[:_MOST_FACTS]

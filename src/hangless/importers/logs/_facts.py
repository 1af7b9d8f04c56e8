"""What the lines of a job's logs say about each rank. Lines repeat, so only what is new is kept."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field

from hangless.diagnosis._text import signal_name
from hangless.importers import _calls as calls
from hangless.importers.logs._scan import GroupTag, LogMessage, global_rank, scan, tag_of, time_of
from hangless.record._snapshot import Frame
from hangless.record._verdict import Cause

_RESTART_INTERVAL = (
    300.0  # A rank that timed out is dead by then, so a later timeout belongs to a new attempt.
)
_MAX_FACTS_PER_RANK = 8  # Of one sort, on one rank.
_FAILED_WORK = re.compile(r"(?:work|sequence id): (\d{1,18})(?:,\s+last|\s+PG\s+status:\s+last)\s+$")
_SIGNALLER = re.compile(r"timeout\s+from\s+rank\s+(\d{1,6})")
_UNCAUGHT = re.compile(r"\[rank\d+\]: ?([\w.]{0,100})$")
_EXITED_RANK = re.compile(r"\brank\s+: (\d{1,6}) \(local_rank: \d+\)[^\n]*\n[^\n]*$")
_SECONDARY_ERRORS = re.compile(
    r"Dist(?:Backend|Network|Store)Error|CollectiveError|SignalException|ChildFailedError|"
    r"NCCL (?:comm|error|Error)|WorkNCCL|[Gg]loo|by peer|Timed out waiting"
)
# The watchdog aborts its own process, and a launcher ends the others.
_SECONDARY_EXIT_CODES = (0, -signal.SIGABRT, -signal.SIGTERM, -signal.SIGINT)


@dataclass(frozen=True)
class FailedCall:
    """A call that failed. Gloo's lines tell no more than that."""

    seq: int | None = None
    op: str = ""
    inputs: int | None = None
    outputs: int | None = None
    timeout: float = 0.0
    waited: float = 0.0
    tag: GroupTag | None = None


@dataclass(frozen=True)
class GroupStatus:
    tag: GroupTag
    issued: int
    completed: int
    failed: int | None


@dataclass
class RankFacts:
    time: float | None = None
    failed_calls: list[FailedCall] = field(default_factory=list)
    statuses: dict[str, GroupStatus] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()
    own_failure: tuple[Cause, str] | None = None
    """What befell the rank itself, as in "rank 2 {what}"."""


class LogFacts:
    def __init__(self) -> None:
        self.ranks: dict[int, RankFacts] = {}
        self.seen_ranks: set[int] = set()
        """All ranks that any line shows to exist."""
        self.stated_size = 0
        self.guessed_ranks: set[int] = set()
        """Ranks known only by their place in a group that may not be the default one."""
        self.ownerless = 0
        self.restarted_at: float | None = None

    def read(self, pieces: Iterable[str], owner: int | None = None) -> bool:
        """Returns whether it holds any failure. `owner` is the rank that the file is named after."""
        has_failure = False
        for message in scan(pieces, self.seen_ranks):
            if "size" in message.found.re.groupindex:
                if (size := message.number("size") or 0) <= calls.MAX_RANKS:
                    self.stated_size = max(self.stated_size, size)
            elif message.kind in ("error", "exception", "exit"):
                has_failure |= self._read_ending(message)
            else:
                has_failure |= self._read_failure(message, owner)
        return has_failure

    def _facts_of(self, rank: int) -> RankFacts:
        return self.ranks.setdefault(rank, RankFacts()) if rank < calls.MAX_RANKS else RankFacts()

    def _read_ending(self, message: LogMessage) -> bool:
        if message.kind == "exit":
            found, status = _EXITED_RANK.search(message.before), message.number("status") or 0
            if not found or status in _SECONDARY_EXIT_CODES:
                return False
            facts = self._facts_of(int(found[1]))
            how = f"was killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
            facts.own_failure = facts.own_failure or (Cause.DIED, how)
            return True
        found = _UNCAUGHT.search(prefix := message.prefix)
        rank = global_rank(prefix)
        if not found or rank is None:
            return False
        exception = found[1] + message.found[0].partition("[rank")[0].rstrip()
        facts = self._facts_of(rank)
        if not _SECONDARY_ERRORS.search(exception):
            facts.own_failure = Cause.RAISED, f"raised {exception}"
        elif not facts.failed_calls:
            facts.failed_calls.append(FailedCall())
        return True

    def _read_failure(self, message: LogMessage, owner: int | None) -> bool:
        prefix = message.prefix
        if message.kind == "gloo broken" and "gloo" not in prefix.lower():
            return False
        rank, tag = global_rank(prefix), tag_of(prefix)
        if rank is None and tag and (tag.group == "0" or owner is None):
            rank = tag.group_rank
            if tag.group != "0":
                self.guessed_ranks.add(rank)
        if (rank := owner if rank is None else rank) is None:
            self.ownerless += message.kind != "stack"
            return message.kind != "stack"
        facts = self._facts_in_attempt(rank, time_of(prefix))
        if message.kind == "stack":
            frames = reversed(message.frames()[: calls.MAX_STACK_DEPTH])
            facts.frames = facts.frames or tuple(calls.make_frame(*frame) for frame in frames)
        elif message.kind == "stuck":
            facts.own_failure = facts.own_failure or (Cause.FROZEN, "had its NCCL watchdog stuck")
        elif message.kind == "status":
            self._read_status(message, facts, tag or GroupTag(None, "", rank), prefix)
        elif message.kind == "timeout":
            seconds = (max(0, message.number(name) or 0) / 1e3 for name in ("timeout", "waited"))
            sizes = message.number("inputs"), message.number("outputs")
            _add_failed_call(
                facts,
                FailedCall(
                    message.number("seq"), message.found["op"], *sizes, next(seconds), next(seconds), tag
                ),
            )
        else:
            _add_failed_call(facts, FailedCall())
        return True

    def _facts_in_attempt(self, rank: int, time: float | None) -> RankFacts:
        """The rank's facts in the latest attempt. Those of an earlier one are thrown away."""
        facts = self._facts_of(rank)
        if time is not None and facts.time is not None and abs(time - facts.time) > _RESTART_INTERVAL:
            if time < facts.time:
                self.restarted_at = max(self.restarted_at or 0.0, facts.time)
                return RankFacts()
            if facts.failed_calls:
                self.restarted_at = max(self.restarted_at or 0.0, time)
                facts = self.ranks[rank] = RankFacts()
        facts.time = facts.time if time is None else time
        return facts

    def _read_status(self, message: LogMessage, facts: RankFacts, tag: GroupTag, prefix: str) -> None:
        self.seen_ranks.update(map(int, _SIGNALLER.findall(prefix)))
        failed = _FAILED_WORK.search(prefix)
        issued, completed = (max(0, message.number(name) or 0) for name in ("issued", "completed"))
        known = facts.statuses.get(tag.group or "")
        if len(facts.statuses) < _MAX_FACTS_PER_RANK and not (known and known.failed is not None):
            facts.statuses[tag.group or ""] = GroupStatus(
                tag, issued, completed, int(failed[1]) if failed else None
            )

    def latest_attempt(self) -> dict[int, RankFacts]:
        since = (self.restarted_at or 0.0) - _RESTART_INTERVAL
        return {
            rank: own for rank, own in sorted(self.ranks.items()) if own.time is None or own.time >= since
        }


def _add_failed_call(facts: RankFacts, timeout: FailedCall) -> None:
    if timeout.op:
        facts.failed_calls = [known for known in facts.failed_calls if known.op]
    elif facts.failed_calls:
        return
    if not any((known.seq, known.op) == (timeout.seq, timeout.op) for known in facts.failed_calls):
        facts.failed_calls = sorted([*facts.failed_calls, timeout], key=lambda known: known.seq or 0)[
            :_MAX_FACTS_PER_RANK
        ]

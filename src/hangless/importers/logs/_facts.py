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

# Failure lines that lie more seconds apart belong to different attempts of the job. A rank that has timed out
# is dead by then.
_RESTART_INTERVAL = 300.0
_MAX_FACTS_PER_RANK = 8  # How many failed calls, and how many group statuses, are kept of one rank.
# The number of the failed call, just before a status message.
_FAILED_WORK = re.compile(r"(?:work|sequence id): (\d{1,18})(?:,\s+last|\s+PG\s+status:\s+last)\s+$")
# The rank whose timeout made this one print its status.
_SIGNALLER = re.compile(r"timeout\s+from\s+rank\s+(\d{1,6})")
# The start of an exception's name, on a line where torch's excepthook has put the rank.
_UNCAUGHT = re.compile(r"\[rank\d+\]: ?([\w.]{0,100})$")
# The rank in torchrun's summary, on the line before its exit code.
_EXITED_RANK = re.compile(r"\brank\s+: (\d{1,6}) \(local_rank: \d+\)[^\n]*\n[^\n]*$")
# Exceptions that a rank gets because another rank has failed.
_SECONDARY_ERRORS = re.compile(
    r"Dist(?:Backend|Network|Store)Error|CollectiveError|SignalException|ChildFailedError|"
    r"NCCL (?:comm|error|Error)|WorkNCCL|[Gg]loo|by peer|Timed out waiting"
)
# Exit codes that blame nobody: the watchdog aborts its own process, and a launcher ends the others.
_SECONDARY_EXIT_CODES = (0, -signal.SIGABRT, -signal.SIGTERM, -signal.SIGINT)


@dataclass(frozen=True)
class FailedCall:
    """A call that timed out or lost its connection. Gloo's lines give none of the fields."""

    seq: int | None = None
    op: str = ""
    inputs: int | None = None  # The number of elements, like `outputs`.
    outputs: int | None = None
    timeout: float = 0.0  # In seconds, like `waited`.
    waited: float = 0.0
    tag: GroupTag | None = None


@dataclass(frozen=True)
class GroupStatus:
    """The numbers of a rank's last issued, last completed and failed call in one group."""

    tag: GroupTag
    issued: int
    completed: int
    failed: int | None


@dataclass
class RankFacts:
    """What the logs say about one rank in one attempt."""

    time: float | None = None  # When its latest failure line was written.
    failed_calls: list[FailedCall] = field(default_factory=list)
    statuses: dict[str, GroupStatus] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()
    # What happened to the rank itself: a cause, and the words that follow "rank 2".
    own_failure: tuple[Cause, str] | None = None


class LogFacts:
    """What all logs of a job say, gathered one file after another with `read`."""

    def __init__(self) -> None:
        self.ranks: dict[int, RankFacts] = {}
        self.seen_ranks: set[int] = set()
        """All ranks that any line shows to exist."""
        self.stated_size = 0  # The largest world size that any line states.
        # Ranks known only by their rank within a group that may not be the default one.
        self.guessed_ranks: set[int] = set()
        self.ownerless = 0  # How many failure lines name no rank.
        self.restarted_at: float | None = None  # A time in the latest attempt, if there were several.

    def read(self, pieces: Iterable[str], owner: int | None = None) -> bool:
        """Read one log, and return whether it shows a failure.

        `owner` is the rank that the file is named after, for lines that name none.
        """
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
        """The rank's facts. Those of an impossibly high rank are not kept."""
        return self.ranks.setdefault(rank, RankFacts()) if rank < calls.MAX_RANKS else RankFacts()

    def _read_ending(self, message: LogMessage) -> bool:
        """Note an uncaught exception, or an exit code from torchrun. Returns whether it is a failure."""
        if message.kind == "exit":
            found = _EXITED_RANK.search(message.before)
            status = message.number("status") or 0
            if not found or status in _SECONDARY_EXIT_CODES:
                return False
            facts = self._facts_of(int(found[1]))
            how = f"was killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
            facts.own_failure = facts.own_failure or (Cause.DIED, how)
            return True
        prefix = message.prefix
        found = _UNCAUGHT.search(prefix)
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
        """Note a message of NCCL's watchdog or of Gloo. Returns whether it shows a failure."""
        prefix = message.prefix
        if message.kind == "gloo broken" and "gloo" not in prefix.lower():
            return False
        rank = global_rank(prefix)
        tag = tag_of(prefix)
        if rank is None and tag and (tag.group == "0" or owner is None):
            rank = tag.group_rank
            if tag.group != "0":
                self.guessed_ranks.add(rank)
        if rank is None:
            rank = owner
        if rank is None:
            if message.kind == "stack":
                return False
            self.ownerless += 1
            return True
        facts = self._facts_in_attempt(rank, time_of(prefix))
        if message.kind == "stack":
            frames = reversed(message.frames()[: calls.MAX_STACK_DEPTH])
            facts.frames = facts.frames or tuple(calls.make_frame(*frame) for frame in frames)
        elif message.kind == "stuck":
            facts.own_failure = facts.own_failure or (Cause.FROZEN, "had its NCCL watchdog stuck")
        elif message.kind == "status":
            self._read_status(message, facts, tag or GroupTag(None, "", rank), prefix)
        elif message.kind == "timeout":
            call = FailedCall(
                seq=message.number("seq"),
                op=message.found["op"],
                inputs=message.number("inputs"),
                outputs=message.number("outputs"),
                timeout=max(0, message.number("timeout") or 0) / 1e3,
                waited=max(0, message.number("waited") or 0) / 1e3,
                tag=tag,
            )
            _add_failed_call(facts, call)
        else:
            _add_failed_call(facts, FailedCall())
        return True

    def _facts_in_attempt(self, rank: int, time: float | None) -> RankFacts:
        """The facts to which a line that this rank wrote at `time` belongs.

        A line of a later attempt replaces what is known of the rank. A line of an earlier one gets facts that
        are not kept.
        """
        facts = self._facts_of(rank)
        if time is not None and facts.time is not None and abs(time - facts.time) > _RESTART_INTERVAL:
            if time < facts.time:
                self.restarted_at = max(self.restarted_at or 0.0, facts.time)
                return RankFacts()
            if facts.failed_calls:
                self.restarted_at = max(self.restarted_at or 0.0, time)
                facts = RankFacts()
                self.ranks[rank] = facts
        if time is not None:
            facts.time = time
        return facts

    def _read_status(self, message: LogMessage, facts: RankFacts, tag: GroupTag, prefix: str) -> None:
        """Note a group's counters. A status that names the failed call is never replaced."""
        self.seen_ranks.update(map(int, _SIGNALLER.findall(prefix)))
        failed = _FAILED_WORK.search(prefix)
        issued = max(0, message.number("issued") or 0)
        completed = max(0, message.number("completed") or 0)
        known = facts.statuses.get(tag.group or "")
        if len(facts.statuses) < _MAX_FACTS_PER_RANK and not (known and known.failed is not None):
            facts.statuses[tag.group or ""] = GroupStatus(
                tag, issued, completed, int(failed[1]) if failed else None
            )

    def latest_attempt(self) -> dict[int, RankFacts]:
        """The facts of each rank, without the ranks that wrote only in earlier attempts."""
        since = (self.restarted_at or 0.0) - _RESTART_INTERVAL
        return {
            rank: own for rank, own in sorted(self.ranks.items()) if own.time is None or own.time >= since
        }


def _add_failed_call(facts: RankFacts, call: FailedCall) -> None:
    """Keep the rank's earliest failed calls, each once. One without a name counts only while it is alone."""
    if call.op:
        facts.failed_calls = [known for known in facts.failed_calls if known.op]
    elif facts.failed_calls:
        return
    if not any((known.seq, known.op) == (call.seq, call.op) for known in facts.failed_calls):
        in_order = sorted([*facts.failed_calls, call], key=lambda known: known.seq or 0)
        facts.failed_calls = in_order[:_MAX_FACTS_PER_RANK]
